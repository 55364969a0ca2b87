"""The interactive view's files, and the view as one self-contained page."""

import html
import json
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}
DATA_TAG = '<script type="application/json" id="report">'
_POLICY = "default-src 'none'; script-src 'unsafe-inline' data:; style-src 'unsafe-inline'"


@cache
def web_files() -> dict[str, str]:
    files = Path(__file__).with_name("web").iterdir()
    return {file.name: file.read_text("utf-8") for file in files if file.suffix in MEDIA_TYPES}


def _script_json(value: object) -> str:
    return json.dumps(value, allow_nan=False).replace("<", "\\u003c")


def standalone_page(content: dict[str, Any]) -> str:
    """The same modules that the TensorBoard tab loads, inlined through an import map so that no bundler is needed."""
    files = web_files()
    imports = {
        f"selective/{name}": "data:text/javascript," + quote(source.replace('from "./', 'from "selective/'))
        for name, source in files.items()
        if name.endswith(".js")
    }
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{html.escape(content["title"])}</title>
<style>{files["style.css"]}{files["report.css"]}</style>
<script type="importmap">{_script_json({"imports": imports})}</script>
</head>
<body>
<noscript>This report needs JavaScript.</noscript>
{DATA_TAG}{_script_json(content)}</script>
<script type="module">import {{ showReport }} from "selective/report.js"; showReport();</script>
</body>
</html>
"""


def framed(page: str) -> str:
    """The page inside a notebook, kept apart from the notebook's own styles and scripts."""
    style = "width:100%;height:720px;border:0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
