"""Writes docs/reference.md from the shipped roles and the recipes' schemas."""

import json
from pathlib import Path

from batchyard.project.files import Project, shipped

DOCS = Path(__file__).resolve().parent
KINDS = {"array": "list", "object": "mapping"}


def options_of(field):
    return [option for option in field.get("anyOf", [field]) if option.get("type") != "null"]


def kind_of(field):
    first = options_of(field)[0]
    if "$ref" in first:
        return "mapping"
    if "enum" in first:
        return ", ".join(f"`{word}`" for word in first["enum"])
    kind = first.get("format", KINDS.get(first["type"], first["type"]))
    return f"{kind}, from {first['minimum']:g}" if "minimum" in first else kind


def attribute_rows(prefix, model, whole):
    """A mapping of models, such as queues by name, gets rows for the keys of each."""
    if isinstance(inner := model.get("additionalProperties"), dict) and "$ref" in inner:
        yield from attribute_rows(f"{prefix}.NAME", whole["$defs"][inner["$ref"].rpartition("/")[2]], whole)
    if "$ref" in (first := options_of(model)[0]):
        yield from attribute_rows(prefix, whole["$defs"][first["$ref"].rpartition("/")[2]], whole)
    for key, field in model.get("properties", {}).items():
        default = f"`{json.dumps(field['default'])}`" if field.get("default") not in (None, [], {}) else "none"
        default = "required" if key in model.get("required", ()) else default
        yield f"| `{prefix}.{key}` | {kind_of(field)} | {default} | {field.get('description', '')} |"
        yield from attribute_rows(f"{prefix}.{key}", field, whole)


def reference():
    project = Project(DOCS / "no project" / "inventory.py")
    rows = ["# Roles and attributes", "", "`make docs` generates this page.", "", "## Roles", ""]
    rows += ["| Role | Does | Includes | Recipes |", "|---|---|---|---|"]
    for file in sorted(shipped("roles").glob("*.yaml")):
        role, _ = project.role(file.stem, "")
        lists = [", ".join(f"`{name}`" for name in names) for names in (role.roles, role.recipes)]
        rows.append(f"| `{file.stem}` | {role.description} | {lists[0]} | {lists[1]} |")
    rows += ["", "## Attributes"]
    for section, schema in sorted(project.schemas.items()):
        model = schema.model_json_schema()
        if table := list(attribute_rows(section, model, model)):
            rows += ["", f"### {section}", "", "| Key | Type | Default | Meaning |", "|---|---|---|---|", *table]
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    (DOCS / "reference.md").write_text(reference())
