"""Writes docs/reference.md from the shipped roles and the recipes' schemas."""

import json
from pathlib import Path

from pydantic import RootModel

from batchyard.project.files import Project, shipped
from batchyard.recipes.users import Account

DOCS = Path(__file__).resolve().parent


def kind_of(field):
    options = [option for option in field.get("anyOf", [field]) if option["type"] != "null"]
    kind = options[0]["type"]
    if "minimum" in options[0]:
        return f"{kind}, from {options[0]['minimum']}"
    return "list" if kind == "array" else kind


def reference():
    project = Project(DOCS / "no project" / "inventory.py")
    rows = ["# Roles and attributes", "", "`make docs` generates this page.", "", "## Roles", ""]
    rows += ["| Role | Does | Includes | Recipes |", "|---|---|---|---|"]
    for file in sorted(shipped("roles").glob("*.yaml")):
        role, _ = project.role(file.stem, "")
        lists = [", ".join(f"`{name}`" for name in names) for names in (role.roles, role.recipes)]
        rows.append(f"| `{file.stem}` | {role.description} | {lists[0]} | {lists[1]} |")
    rows += ["", "## Attributes", "", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
    for section, schema in sorted(project.schemas.items()):
        prefix, model = (f"{section}.NAME", Account) if issubclass(schema, RootModel) else (section, schema)
        for key, field in model.model_json_schema()["properties"].items():
            default = f"`{json.dumps(field['default'])}`" if field["default"] not in (None, []) else "none"
            rows.append(f"| `{prefix}.{key}` | {kind_of(field)} | {default} | {field.get('description', '')} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    (DOCS / "reference.md").write_text(reference())
