// The view lives in the URL, so a link, a reload and the back button all keep it.

const FOR_SERVER = ["model", "last", "start", "end", "slice", "figure", "threshold"];
const changes = new EventTarget();

export const get = (key) => new URLSearchParams(location.search).get(key);

// The address of this view with some parts changed. Null removes a part.
export function link(parts) {
  const query = new URLSearchParams(location.search);
  if ("slice" in parts) query.delete("where");
  for (const [key, value] of Object.entries(parts)) {
    if (value === null) query.delete(key);
    else query.set(key, value);
  }
  return `?${query}`;
}

export const lastLink = (last) => link({ last, start: null, end: null });

export function go(address, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", address === "?" ? location.pathname : address);
  changes.dispatchEvent(new Event("change"));
}

export const onChange = (listener) => changes.addEventListener("change", listener);

// Built from the origin, since fetch refuses an address that was opened with a password in it.
export const api = (path) => new URL(`api/${path}`, location.origin + location.pathname);

export function request() {
  const url = api("dashboard");
  for (const key of FOR_SERVER) if (get(key) !== null) url.searchParams.set(key, get(key));
  for (const condition of new URLSearchParams(location.search).getAll("where")) url.searchParams.append("where", condition);
  return url;
}

addEventListener("popstate", () => changes.dispatchEvent(new Event("change")));

document.addEventListener("click", (event) => {
  const address = event.target.closest("a[href^='?']")?.getAttribute("href");
  if (!address || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(address);
});

document.addEventListener("change", ({ target }) => {
  const key = target.dataset.sets;
  if (!key) return;
  const ofOldModel = key === "model" ? { slice: null, figure: null, threshold: null, sort: null, find: null } : {};
  go(link({ ...ofOldModel, [key]: target.value }));
});
