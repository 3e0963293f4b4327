"""Gives the site what lies outside `docs/`: the changelog, the examples and the commands' help."""

import re
from pathlib import Path

import typer
from mkdocs.structure.files import File

from epistore.cli.app import app

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    changelog = (ROOT / "CHANGELOG.md").read_text().replace("](docs/", "](")
    examples = "# Examples\n\nThese scripts are in the repository's folder `examples`.\n"
    for script in sorted(ROOT.glob("examples/*.py")):
        examples += f"\n## {script.stem}\n\n```python\n{script.read_text()}```\n"
    files.append(File.generated(config, "CHANGELOG.md", content=changelog))
    files.append(File.generated(config, "examples.md", content=examples))


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "commands.md":
        return markdown + help_of_commands()
    # Links are written to work in the repository. Here they lead to the pages made above.
    markdown = markdown.replace("../CHANGELOG.md", "CHANGELOG.md")
    markdown = re.sub(r"\.\./examples/(\w+)\.py\)", r"examples.md#\1)", markdown)
    return re.sub(r"\.\./examples/?\)", "examples.md)", markdown)


def help_of_commands():
    text = ""
    for name, command in typer.main.get_command(app).commands.items():
        context = typer.Context(command, info_name=f"epistore {name}", terminal_width=90)
        text += f"\n## epistore {name}\n\n```text\n{command.get_help(context)}\n```\n"
    return text
