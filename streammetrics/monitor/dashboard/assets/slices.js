// The table of slices, which sorts, searches, and filters the rest of the page.

import { get, go, link } from "./address.js";
import { byId, caption, fill, h } from "./dom.js";

const MAX_ROWS = 200;
const collator = new Intl.Collator(undefined, { numeric: true });

byId("find").addEventListener("input", ({ target }) => go(link({ find: target.value || null }), { replace: true }));

byId("slice-table").addEventListener("click", ({ target }) => {
  if (!target.closest("a")) target.closest("tbody tr")?.querySelector("a").click();
});

export function showSlices({ slices }) {
  byId("slices").hidden = !slices;
  if (!slices) return;
  const wanted = (byId("find").value = get("find") ?? "").toLowerCase();
  const sort = get("sort") ?? "";
  const column = slices.keys.indexOf(sort.replace(/^-/, ""));
  const sign = sort.startsWith("-") ? -1 : 1;
  const rows = slices.rows.filter((row) => row.cells[0].toLowerCase().includes(wanted));
  rows.sort(column < 0 ? (a, b) => b.firing - a.firing : (a, b) => compare(a.values[column], b.values[column], sign));

  const heading = (title, at) => {
    const rises = at === column ? sign < 0 : at === 0;
    const order = at === column && (sign > 0 ? "ascending" : "descending");
    const href = link({ sort: `${rises ? "" : "-"}${slices.keys[at]}` });
    return h(at ? "th" : "th.sm-name", { "aria-sort": order }, h("a", { href }, title));
  };
  const table = h(
    "table",
    {},
    h("thead", {}, h("tr", {}, slices.headings.map(heading))),
    h("tbody", {}, rows.slice(0, MAX_ROWS).map(row)),
  );
  fill(byId("slice-table"), h("div.sm-scroll", {}, table), caption(note(rows.length, slices)));
}

function compare(a, b, sign) {
  if (typeof a === "string") return sign * collator.compare(a, b);
  return (a === null) - (b === null) || sign * (a - b); // undefined metrics go last either way
}

function row({ slice, firing, cells, intervals }) {
  const isChosen = slice === get("slice");
  const name = h("a", { href: link({ slice: isChosen ? null : slice }), title: cells[0] }, cells[0]);
  return h(
    firing ? "tr.firing" : "tr",
    { "aria-current": isChosen && "true" },
    h("td.sm-name", {}, h("span.dot", { role: "img", "aria-label": firing ? "An alert is firing" : "No alert" }), name),
    cells.slice(1).map((cell, at) => h("td", { title: intervals[at + 1] && `95% interval: ${intervals[at + 1]}` }, cell)),
  );
}

function note(found, { keys }) {
  if (!found) return "No slice has that in its name.";
  if (found > MAX_ROWS) return `The first ${MAX_ROWS} of ${found.toLocaleString("en")}. Sort or search for the others.`;
  const loss = " Avoidable loss is the share of all loss that would go if the slice did as well as the average, for its base rate.";
  return `Choose a slice to filter the page.${keys.includes("avoidable_loss") ? loss : ""}`;
}
