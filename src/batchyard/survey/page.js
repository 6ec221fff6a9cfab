"use strict";
// Tables that sort and filter. A column holds each of its values once, and for each row the number of its value.
const PAGE = 25;
const tables = JSON.parse(document.getElementById("tables").textContent);
const collator = new Intl.Collator("en", { numeric: true });
const text = (value) => (value === null ? "" : String(value));
const compare = (a, b) => (typeof a === "number" && typeof b === "number" ? a - b : collator.compare(text(a), text(b)));

function add(parent, tag, content = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = content;
  return element;
}

// A word is looked for in the columns on show. COLUMN=, !=, <, >, <=, >= or : and a value asks any one column.
function matcher(word, columns, shown) {
  const [, name, sign, given] = word.match(/^(.+?)(<=|>=|!=|==?|<|>|:)(.*)$/) ?? [];
  const column = columns.find((each) => each.name.toLowerCase() === name);
  const wanted = (column ? given : word).replaceAll('"', "");
  const order = (value) => compare(typeof value === "number" ? value : text(value).toLowerCase(), typeof value === "number" && wanted !== "" && !isNaN(wanted) ? +wanted : wanted);
  const passes = (value) => {
    if (!column || sign === ":") return text(value).toLowerCase().includes(wanted);
    if (sign === "!=") return order(value) !== 0;
    if (value === null) return wanted === "";
    return sign.includes(["<", "=", ">"][Math.sign(order(value)) + 1]);
  };
  const verdicts = (column ? [column] : shown).map((each) => [each.rows, each.values.map(passes)]);
  return (row) => verdicts.some(([rows, passed]) => passed[rows[row]]);
}

function setUp(box) {
  const { columns, shown: names } = tables[box.dataset.table];
  const [filter, chooser, count, previous, next, head, body] = ["input", "select", ".count", ".previous", ".next", "thead tr", "tbody"].map((part) => box.querySelector(part));
  const all = columns.length ? [...columns[0].rows.keys()] : [];
  let shown = names.flatMap((name) => columns.filter((column) => column.name === name));
  let [sorted, direction, first, rows] = [null, 1, 0, all];

  function choose() {
    const tests = (filter.value.toLowerCase().match(/(?:"[^"]*"|\S)+/g) ?? []).map((word) => matcher(word, columns, shown));
    rows = all.filter((row) => tests.every((test) => test(row)));
    if (sorted) {
      const { values } = sorted;
      const ranks = [];
      [...values.keys()].sort((a, b) => compare(values[a], values[b])).forEach((number, rank) => {
        ranks[number] = values[number] === null ? values.length : direction * rank;
      });
      rows.sort((a, b) => ranks[sorted.rows[a]] - ranks[sorted.rows[b]]);
    }
    turn(0);
  }

  function turn(to) {
    first = to;
    body.replaceChildren();
    for (const row of rows.slice(first, first + PAGE)) {
      const line = add(body, "tr");
      for (const column of shown) {
        const cell = add(line, "td", text(column.values[column.rows[row]]));
        cell.title = cell.textContent;
        cell.classList.toggle("n", column.isNumeric);
      }
    }
    [...head.children].forEach((cell, at) => {
      cell.ariaSort = shown[at] !== sorted ? "none" : direction > 0 ? "ascending" : "descending";
    });
    const last = Math.min(first + PAGE, rows.length);
    count.textContent = rows.length ? `${first + 1} to ${last} of ${rows.length.toLocaleString("en")}` : "None matches";
    [previous.disabled, next.disabled] = [first === 0, last === rows.length];
  }

  function arrange() {
    head.replaceChildren();
    for (const column of shown) {
      const cell = add(head, "th");
      cell.classList.toggle("n", column.isNumeric);
      add(cell, "button", column.name);
      cell.addEventListener("click", () => {
        [sorted, direction] = [column, sorted === column ? -direction : 1];
        choose();
      });
    }
    chooser.length = 1;
    columns.forEach((column, at) => chooser.add(new Option(`${shown.includes(column) ? "✓ " : ""}${column.name}`, at)));
    choose();
  }

  for (const column of columns) column.isNumeric = column.values.every((value) => typeof value !== "string");
  filter.addEventListener("input", choose);
  previous.addEventListener("click", () => turn(first - PAGE));
  next.addEventListener("click", () => turn(first + PAGE));
  chooser.addEventListener("change", () => {
    const column = columns[chooser.value];
    shown = shown.includes(column) ? shown.filter((each) => each !== column) : [...shown, column];
    arrange();
  });
  arrange();
}

document.querySelectorAll(".sortable").forEach(setUp);
