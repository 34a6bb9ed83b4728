// Display settings shared by all views: window width and level, and marker visibility.

import { createElement, getElement } from "./dom.js";

export class DisplaySettings extends EventTarget {
  range = [0, 255]; // the pixel values displayed as black and as white
  showMarkers = true;
  #presets = [];

  constructor() {
    super();
    getElement("toggle-markers").onclick = () => this.toggleMarkers();
  }

  loadPresets(windows) {
    this.#presets = Object.values(windows);
    const createButton = ([name, range]) =>
      createElement("button", { title: "Next window (W)", onclick: () => this.#setRange(range) }, name);
    getElement("windows").replaceChildren(...Object.entries(windows).map(createButton));
    this.#setRange(this.#presets[0]);
  }

  selectNextPreset() {
    this.#setRange(this.#presets[(this.#presets.indexOf(this.range) + 1) % this.#presets.length]);
  }

  /** Scale the window width by exp(`widthChange`), and shift the level by `levelChange` times the width. */
  adjustWindow(widthChange, levelChange) {
    const [black, white] = this.range;
    const level = (black + white) / 2 + levelChange * Math.abs(white - black);
    const halfWidth = ((white - black) / 2) * Math.exp(widthChange);
    this.#setRange([level - halfWidth, level + halfWidth]);
  }

  toggleMarkers() {
    this.showMarkers = !this.showMarkers;
    getElement("toggle-markers").ariaPressed = this.showMarkers;
    this.dispatchEvent(new Event("change"));
  }

  get label() {
    const [black, white] = this.range;
    const width = Math.abs(white - black);
    const formatValue = (value) => (width >= 20 ? Math.round(value) : Number(value.toPrecision(3)));
    return `W ${formatValue(width)} · L ${formatValue((black + white) / 2)}`;
  }

  #setRange(range) {
    this.range = range;
    [...getElement("windows").children].forEach((
      button,
      index,
    ) => (button.ariaPressed = this.#presets[index] === range));
    this.dispatchEvent(new Event("change"));
  }
}

/** Adjust the window while the pointer drags on `canvas` with the right button. */
export function enableWindowDragging(canvas, display) {
  canvas.addEventListener("contextmenu", (event) => event.preventDefault());
  canvas.addEventListener("pointerdown", (event) => canvas.setPointerCapture(event.pointerId));
  canvas.addEventListener("pointermove", (event) => {
    if (event.buttons === 2) display.adjustWindow(event.movementX / 300, event.movementY / 400);
  });
}
