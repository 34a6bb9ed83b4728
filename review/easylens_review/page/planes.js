// Multiplanar views of the selected item. They show the mask and long axis that an export would contain.

import { getJson } from "./api.js";
import { enableWindowDragging } from "./display.js";
import { clamp, createElement, createOrientationLabels, getElement, showAlert } from "./dom.js";
import {
  createWheelStepCounter,
  drawOverlay,
  getItemState,
  prepareContext,
  WindowedImage,
} from "./rendering.js";

const WHEEL_STEPS_PER_SPAN = 48; // wheel steps across one view

export class MultiplanarView {
  #views = []; // one per plane
  #item = null;
  #requestKey = ""; // identifies the latest request
  #isFetching = false;

  /** With `isPrior`, the planes are those of the prior scan, at the position that matches the item. */
  constructor(display, isPrior = false) {
    Object.assign(this, { display, isPrior, route: isPrior ? "prior-planes" : "planes" });
    this.container = getElement(this.route);
    display.addEventListener("change", () => this.#draw());
    new ResizeObserver(() => this.#draw()).observe(this.container);
  }

  showItem(studyIndex, study, item) {
    if (this.isPrior) this.container.hidden = !study.has_prior;
    if (this.container.hidden) item = null;
    const locationKey = item && [studyIndex, item.slice, item.x, item.y].join();
    if (locationKey !== this.locationKey) {
      Object.assign(this, { locationKey, studyIndex, study, zoom: 1, offsets: [0, 0, 0] });
      this.#views = [];
      this.container.replaceChildren();
      if (this.isPrior && item) this.#showMessage("Registering the prior scan…");
    }
    this.#item = item;
    this.#updatePlanes();
  }

  async #updatePlanes() {
    const item = this.#item;
    const span = item && Math.max(item.span / this.zoom, 1);
    const subject = item && (this.isPrior ? { diameter: item.diameter } : { item_id: item.id });
    const query = item && new URLSearchParams({ ...item.view_center, span, offsets: this.offsets, ...subject });
    const path = item ? `studies/${this.studyIndex}/${this.route}?${query}` : "";
    const requestKey = item ? `${path} ${item.diameter}` : ""; // the diameter changes the mask, but not the path
    if (requestKey === this.#requestKey || !item) {
      this.#requestKey = requestKey;
      return this.#draw();
    }
    if (this.#isFetching) return;
    const request = { locationKey: this.locationKey, span, offsets: [...this.offsets] };
    this.#requestKey = requestKey;
    this.#isFetching = true;
    try {
      const { side: sampleCount, planes } = await getJson(path);
      if (request.locationKey === this.locationKey) this.#receivePlanes(sampleCount, planes, request);
      else this.#requestKey = "";
    } catch (error) {
      if (!this.isPrior) showAlert(error.message);
      else if (request.locationKey === this.locationKey) this.#showMessage(error.message);
    }
    this.#isFetching = false;
    this.#updatePlanes();
  }

  #showMessage(textContent) {
    this.#views = [];
    this.container.replaceChildren(createElement("p", { className: "muted", textContent }));
  }

  #receivePlanes(sampleCount, planes, { span, offsets }) {
    if (!this.#views.length) {
      this.container.replaceChildren();
      this.#views = planes.map((plane, index) => this.#createView(plane, index, sampleCount));
    }
    planes.forEach((plane, index) => {
      const values = new Float32Array(Uint8Array.from(atob(plane.values), (byte) => byte.charCodeAt(0)).buffer);
      Object.assign(this.#views[index], { values, span, offset: offsets[index], overlay: plane.overlay });
    });
    this.#draw();
  }

  #createView({ name: planeName, edges }, index, sampleCount) {
    const name = this.isPrior ? `Prior ${planeName.toLowerCase()}` : planeName;
    const canvas = createElement("canvas", { role: "img", ariaLabel: name });
    const [title, spanLabel] = ["top", "bottom"].map((corner) =>
      createElement("span", { className: `corner ${corner}` })
    );
    const countSteps = createWheelStepCounter();
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      const { span } = this.#item;
      if (event.ctrlKey) this.zoom = clamp(this.zoom * 1.25 ** countSteps(event), 0.25, 4);
      else if (this.#views.length > 1) {
        this.offsets[index] = clamp(
          this.offsets[index] + (countSteps(event) * span) / WHEEL_STEPS_PER_SPAN,
          -span,
          span,
        );
      }
      this.#updatePlanes();
    }, { passive: false });
    enableWindowDragging(canvas, this.display);
    this.container.append(
      createElement("div", { className: "view" }, canvas, ...createOrientationLabels(edges), title, spanLabel),
    );
    return { name, canvas, title, spanLabel, windowedImage: new WindowedImage(sampleCount, sampleCount) };
  }

  #draw() {
    for (const { name, canvas, title, spanLabel, windowedImage, values, span, offset, overlay } of this.#views) {
      const context = prepareContext(canvas);
      const canvasSize = canvas.clientWidth;
      context.drawImage(windowedImage.render(values, this.display.range), 0, 0, canvasSize, canvasSize);
      if (overlay && this.display.showMarkers) {
        const convertPoint = (point) => point.map((fraction) => fraction * canvasSize);
        drawOverlay(context, overlay.outlines, overlay.long_axis, getItemState(this.#item), convertPoint);
      }
      title.textContent = Math.abs(offset) < 0.05
        ? name
        : `${name} ${offset > 0 ? "+" : "−"}${Math.abs(offset).toFixed(1)}`;
      spanLabel.textContent = `${Math.round(span)} ${this.study.unit} wide`;
    }
  }
}
