"""What the site needs beyond MkDocs: the README, the changelog, colours for code, and a search that works from disk."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files
from pygments.formatters import HtmlFormatter


def on_files(files: Files, config: Any) -> None:
    root = Path(config.config_file_path).parent
    readme = (root / "README.md").read_text("utf-8")
    index = readme.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
    files.append(File.generated(config, "index.md", content=index))
    files.append(File.generated(config, "changelog.md", abs_src_path=str(root / "CHANGELOG.md")))
    files.append(File.generated(config, "theme/code.css", content=HtmlFormatter().get_style_defs(".highlight")))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("](../README.md", "](index.md")


def on_post_build(config: Any) -> None:
    """MkDocs' own search fetches its index from a worker, which browsers allow only on a server."""
    folder = Path(config.site_dir, "search")
    index = (folder / "search_index.json").read_text("utf-8")
    script = Path(__file__).with_name("search.js").read_text("utf-8")
    (folder / "main.js").write_text(f"const SECTIONS = {index}.docs;\n{script}", "utf-8")
