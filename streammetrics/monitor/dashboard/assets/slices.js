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
  byId("slices").hidden = !slices?.rows.length;
  if (!slices) return;
  const grouping = ({ title, by, chosen, alarm }) =>
    h("a", { href: link({ by, find: null }), "aria-current": chosen && "true" }, alarm && dot(alarm), title);
  fill(
    byId("grouping"),
    h("h3", {}, slices.title),
    slices.groupings.length > 0 && h("nav.tabs", { "aria-label": "Group by" }, slices.groupings.map(grouping)),
  );
  const wanted = (byId("find").value = get("find") ?? "").trim().toLowerCase();
  const sort = get("sort") ?? "";
  const column = slices.keys.indexOf(sort.replace(/^-/, ""));
  const sign = sort.startsWith("-") ? -1 : 1;
  const rows = slices.rows.filter((row) => row.cells[0].toLowerCase().includes(wanted));
  rows.sort(column < 0 ? (a, b) => b.alarm - a.alarm : (a, b) => compare(a.values[column], b.values[column], sign));

  const heading = (title, at) => {
    const rises = at === column ? sign < 0 : at === 0;
    const order = at === column && (sign > 0 ? "ascending" : "descending");
    const href = link({ sort: `${rises ? "" : "-"}${slices.keys[at]}` });
    return h(at ? "th" : "th.sm-name", { "aria-sort": order }, h("a", { href, "data-key": `sort ${slices.keys[at]}` }, title));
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

const dot = (alarm) => h(alarm ? "span.dot.firing" : "span.dot", alarm ? { role: "img", "aria-label": "Alert" } : {});

function row({ alarm, chosen, leads, cells, intervals }) {
  const name = h("a", { href: link({ ...leads, find: null }), "data-key": `slice ${cells[0]}` }, cells[0]);
  const cell = (words, at) => h("td", { title: intervals[at + 1] && `95% interval: ${intervals[at + 1]}` }, words);
  return h(
    alarm ? "tr.firing" : "tr",
    { "aria-current": chosen && "true" },
    h("td.sm-name", {}, h("div", {}, dot(alarm), name)),
    cells.slice(1).map(cell),
  );
}

function note(found, slices) {
  if (!found) return "No slice has that in its name.";
  if (found > MAX_ROWS) return `The first ${MAX_ROWS} of ${found.toLocaleString("en")}. Sort or search for the others.`;
  return slices.caption;
}
