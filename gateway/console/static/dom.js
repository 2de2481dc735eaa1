// The only way that the console makes elements. A string always becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined || value === null || value === false) continue;
    if (typeof value === "function") element.addEventListener(name, value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value);
  }
  return fill(element, children);
}

/** Replaces the children. Lists are flattened, and what is false, null or empty is left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** `tag` may have classes, as in "div.card". A function is a listener, and "--name" a CSS variable. */
export function html(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  return filled(document.createElement(name), { class: classes.join(" ") || null, ...attributes }, children);
}

export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export const chip = (text, tone) => html("span.chip", { "data-tone": tone }, text);
export const meter = (share) => html("span.meter", { "--share": Math.min(1, share || 0) });

/** Leaves an unchanged text alone, or a screen reader would announce it again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Keeps the choice, if it is still among the options. Each is [value, label]. */
export function setOptions(select, options) {
  const chosen = select.value;
  const present = [...select.options].map((option) => option.value);
  if (JSON.stringify(present) === JSON.stringify(options.map(([value]) => value))) return;
  fill(select, options.map(([value, label]) => html("option", { value }, label)));
  if (options.some(([value]) => value === chosen)) select.value = chosen;
}
