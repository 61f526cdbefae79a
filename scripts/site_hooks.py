"""MkDocs hooks. Pages link to configs and scripts beside their folder, which the site serves as its own."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]


def on_files(files, config):
    for path in (*ROOT.glob("configs/**/*.*"), *ROOT.glob("scripts/*.*")):
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](../", "](")
