// Building elements, in which a string is always text, and changing the page in place.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter(Boolean);

// h("td.sm-name", { title }, "text"). False and null attributes and children are left out.
export function h(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes)) {
    if (value !== false && value != null) element.setAttribute(key, value);
  }
  element.append(...present(children));
  return element;
}

// Touches only what differs, so that a refresh keeps the focus, scrolling and any open menu.
// The focus follows its `data-key`, and not its place, when rows change their order.
export function fill(parent, ...children) {
  const focused = document.activeElement;
  const key = parent.contains(focused) ? focused.dataset.key : undefined;
  patchChildren(parent, h("div", {}, children));
  if (key === undefined || (focused.isConnected && focused.dataset.key === key)) return;
  focused.blur();
  parent.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

function patchChildren(old, fresh) {
  const wanted = [...fresh.childNodes];
  wanted.forEach((node, at) => {
    const existing = old.childNodes[at];
    if (!existing) old.append(node);
    else if (!existing.isEqualNode(node)) patch(existing, node);
  });
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.nodeType === Node.TEXT_NODE) return old.replaceWith(fresh);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  if (old.nodeName === "OPTION") old.selected = fresh.hasAttribute("selected");
  patchChildren(old, fresh);
}

export const caption = (words) => words && h("p.sm-quiet", {}, words);

// A menu that sets one part of the view. `options` are pairs of a value and its title.
export function menu(key, label, options, chosen) {
  const items = options.map(([value, title]) => h("option", { value, selected: value === chosen }, title));
  return h("select", { "data-sets": key, "aria-label": label }, items);
}

export function tableCard({ title, headings, rows, names, caption: note }, kind = "", ...more) {
  const cell = (tag) => (words, at) => {
    const isPart = words.startsWith("  ");
    return h(`${tag}.${names.includes(at) ? "sm-name" : ""}.${isPart ? "part" : ""}`, {}, words);
  };
  const table = h(
    "table",
    {},
    h("thead", {}, h("tr", {}, headings.map(cell("th")))),
    h("tbody", {}, rows.map((row) => h("tr", {}, row.map(cell("td"))))),
  );
  return h(`section.sm-card.${kind}`, {}, h("h3", {}, title), h("div.sm-scroll", {}, table), caption(note), more);
}
