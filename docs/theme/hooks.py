"""What the site needs beyond MkDocs: the changelog, colours for code, and a search that works from disk."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files
from pygments.formatters import HtmlFormatter


def on_files(files: Files, config: Any) -> None:
    changelog = Path(config.config_file_path).with_name("CHANGELOG.md")
    files.append(File.generated(config, "changelog.md", abs_src_path=str(changelog)))
    files.append(File.generated(config, "theme/code.css", content=HtmlFormatter().get_style_defs(".highlight")))


def on_post_build(config: Any) -> None:
    """MkDocs' own search fetches its index from a worker, which browsers allow only on a server."""
    folder = Path(config.site_dir, "search")
    index = (folder / "search_index.json").read_text("utf-8")
    script = Path(__file__).with_name("search.js").read_text("utf-8")
    (folder / "main.js").write_text(f"const SECTIONS = {index}.docs;\n{script}", "utf-8")
