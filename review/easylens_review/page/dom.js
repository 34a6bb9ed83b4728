// DOM helpers. Strings are always inserted as text, never as HTML.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** Create the patient orientation labels for an image's left, right, top and bottom edges. */
export const createOrientationLabels = (edges) =>
  [...edges].map((letter) => createElement("span", { className: "edge" }, letter));

let alertTimer;

export function showAlert(message, isSuccess = false) {
  const alertBox = Object.assign(getElement("alert"), { textContent: message, className: isSuccess ? "success" : "" });
  alertBox.togglePopover(false); // reopening puts the popover above any open dialog
  alertBox.togglePopover(true);
  clearTimeout(alertTimer);
  alertTimer = setTimeout(() => alertBox.togglePopover(false), isSuccess ? 4000 : 10000);
}
