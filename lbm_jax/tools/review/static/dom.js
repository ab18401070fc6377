export const $ = (id) => document.getElementById(id);

// Children that are strings become text, and never markup.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
