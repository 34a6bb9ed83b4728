// The slice stack view: scrolling, zooming, panning, selection and annotation.

import { enableWindowDragging } from "./display.js";
import { clamp, createElement, getElement } from "./dom.js";
import {
  computeSectionRadius,
  createWheelStepCounter,
  drawMarker,
  drawOverlay,
  getItemState,
  prepareContext,
  WindowedImage,
} from "./rendering.js";
import { SliceCache } from "./slice_cache.js";

const MARKER_MARGIN_PX = 5; // gap between a lesion and its marker, so that the marker does not cover the lesion's edge
const DRAG_THRESHOLD_PX = 4; // pointer travel above which a click is a drag
const DEFAULT_DIAMETER = { mm: 6, px: 16 }; // of an annotation added without dragging

export class StackView {
  index = 0; // the requested slice
  #displayedSlice = null; // the slice on screen, which differs until the requested one has loaded
  #canvas = getElement("slice");
  #items = [];
  #selectedItem = null;
  #overlay = null; // of the selected item: { outlines, key_slice, long_axis }
  #isAnnotating = false;
  #gesture = null;

  /** `onSelect` is called with an item's id, and `onAdd` with a new annotation's slice, x, y and diameter. */
  constructor(display, onSelect, onAdd) {
    Object.assign(this, { display, onSelect, onAdd });
    const countSteps = createWheelStepCounter();
    this.#canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      if (event.ctrlKey) this.zoomBy(Math.exp(-clamp(event.deltaY, -25, 25) / 125), [event.offsetX, event.offsetY]);
      else this.goToSlice(this.index + countSteps(event));
    }, { passive: false });
    this.#canvas.addEventListener("pointerdown", (event) => this.#handlePointerDown(event));
    this.#canvas.addEventListener("pointermove", (event) => this.#handlePointerMove(event));
    this.#canvas.addEventListener("pointerup", () => this.#handlePointerUp());
    enableWindowDragging(this.#canvas, display);
    getElement("position").oninput = (event) => this.goToSlice(event.target.valueAsNumber);
    getElement("fit").onclick = () => this.fitToScreen();
    getElement("annotating").onclick = () => this.setAnnotating();
    display.addEventListener("change", () => this.#draw());
    new ResizeObserver(() => this.#draw()).observe(this.#canvas);
  }

  openStudy(studyIndex, study) {
    this.cache?.stopPrefetching();
    Object.assign(this, { study, windowedImage: new WindowedImage(...study.size) });
    this.cache = new SliceCache(studyIndex, study.slices.length, (index) => this.#handleSliceLoad(index));
    this.#displayedSlice = this.#selectedItem = this.#overlay = null;
    getElement("stack").querySelectorAll(".edge").forEach((
      edge,
      index,
    ) => (edge.textContent = study.edges[index] ?? ""));
    getElement("position").max = study.slices.length - 1;
    getElement("scroller").hidden = study.slices.length === 1;
    this.index = Math.floor(study.slices.length / 2);
    this.setAnnotating(false);
    this.fitToScreen();
  }

  showItems(items, selectedItem) {
    this.#items = items;
    this.#selectedItem = selectedItem;
    getElement("ticks").replaceChildren(...items.map((item) => {
      const tick = createElement("span", { className: getItemState(item) });
      tick.style.bottom = `${(100 * item.slice) / (this.study.slices.length - 1 || 1)}%`;
      return tick;
    }));
    this.#draw();
  }

  showOverlay(overlay) {
    this.#overlay = overlay;
    this.#draw();
  }

  goToSlice(index) {
    this.index = getElement("position").value = clamp(Math.round(index), 0, this.study.slices.length - 1);
    this.cache.setCenterIndex(this.index);
    this.#draw();
  }

  /** Go to an item's slice, and pan to the item if it is outside the viewport. */
  revealItem(item) {
    const [x, y] = this.#convertToScreen([item.x, item.y]);
    if (x < 0 || y < 0 || x > this.#canvas.clientWidth || y > this.#canvas.clientHeight) this.center = [item.x, item.y];
    this.goToSlice(item.view_center.slice);
  }

  fitToScreen() {
    this.zoom = 1;
    this.center = this.study.size.map((length) => length / 2);
    this.#draw();
  }

  /** Zoom by `factor` about the screen point `anchor`, which defaults to the selected item. */
  zoomBy(
    factor,
    anchor = this.#convertToScreen(this.#selectedItem ? [this.#selectedItem.x, this.#selectedItem.y] : this.center),
  ) {
    const anchorInImage = this.#convertToImage(anchor);
    this.zoom = clamp(this.zoom * factor, 0.5, 40);
    this.#pan(anchorInImage, this.#convertToImage(anchor));
  }

  setAnnotating(enabled = !this.#isAnnotating) {
    this.#isAnnotating = getElement("annotating").ariaPressed = enabled;
    getElement("stack").classList.toggle("annotating", enabled);
  }

  /** Display a loaded slice, with its own label, if it is nearer to the requested one than the current slice. */
  #handleSliceLoad(index) {
    if (this.#displayedSlice && Math.abs(index - this.index) >= Math.abs(this.#displayedSlice.index - this.index)) {
      return;
    }
    this.#displayedSlice = { index, values: this.cache.getValues(index) };
    this.#draw();
  }

  /** CSS pixels per millimeter, or per image pixel if the study has no spacing. */
  get #scale() {
    const { size, pixel } = this.study;
    const [width, height] = [size[0] * pixel[0], size[1] * pixel[1]];
    return this.zoom * Math.min(this.#canvas.clientWidth / width, this.#canvas.clientHeight / height);
  }

  get #viewportCenter() {
    return [this.#canvas.clientWidth / 2, this.#canvas.clientHeight / 2];
  }

  #convertToScreen(point) {
    const { pixel } = this.study;
    return point.map((value, axis) =>
      this.#viewportCenter[axis] + (value - this.center[axis]) * pixel[axis] * this.#scale
    );
  }

  #convertToImage(point) {
    const { pixel } = this.study;
    return point.map((value, axis) =>
      this.center[axis] + (value - this.#viewportCenter[axis]) / pixel[axis] / this.#scale
    );
  }

  /** Pan so that the image point `source` moves to the current screen position of `target`. */
  #pan(source, target) {
    this.center = this.center.map((value, axis) =>
      clamp(value + source[axis] - target[axis], 0, this.study.size[axis])
    );
    this.#draw();
  }

  #handlePointerDown(event) {
    const start = [event.offsetX, event.offsetY];
    if (event.button === 0 && this.#displayedSlice) {
      this.#gesture = { start, pixel: this.#convertToImage(start), distance: 0, dragged: false };
    }
  }

  #handlePointerMove(event) {
    const gesture = this.#gesture;
    if (!gesture) return;
    gesture.distance = Math.hypot(event.offsetX - gesture.start[0], event.offsetY - gesture.start[1]);
    gesture.dragged ||= gesture.distance > DRAG_THRESHOLD_PX;
    if (this.#isAnnotating) this.#draw();
    else if (gesture.dragged) this.#pan(gesture.pixel, this.#convertToImage([event.offsetX, event.offsetY]));
  }

  #handlePointerUp() {
    const gesture = this.#gesture;
    this.#gesture = null;
    if (gesture && this.#isAnnotating) {
      const diameter = gesture.distance > DRAG_THRESHOLD_PX
        ? (2 * gesture.distance) / this.#scale
        : DEFAULT_DIAMETER[this.study.unit];
      const [x, y] = gesture.pixel;
      this.setAnnotating(false);
      this.onAdd({ slice: this.#displayedSlice.index, x, y, diameter: Math.max(Math.round(10 * diameter) / 10, 0.1) });
    } else if (gesture && !gesture.dragged) {
      const hits = this.#computeMarkers().filter(({ x, y, radius }) =>
        Math.hypot(x - gesture.start[0], y - gesture.start[1]) <= radius
      );
      const [smallest] = hits.sort((first, second) => first.radius - second.radius);
      if (smallest) this.onSelect(smallest.item.id);
    }
  }

  /** Return the markers of the items that the displayed slice intersects, in screen coordinates. */
  #computeMarkers() {
    const { depths } = this.study;
    const { index } = this.#displayedSlice;
    return this.#items.flatMap((item) => {
      const nearestIndex = Math.round(item.slice);
      const offset = nearestIndex === index ? 0 : depths ? depths[index] - depths[nearestIndex] : Infinity;
      const radius = computeSectionRadius(item.diameter, offset) * this.#scale;
      const [x, y] = this.#convertToScreen([item.x, item.y]);
      return radius ? [{ item, x, y, radius: radius + MARKER_MARGIN_PX, label: item.label }] : [];
    });
  }

  #draw() {
    if (!this.study || !this.#canvas.clientWidth) return;
    const values = this.cache.getValues(this.index);
    if (values) this.#displayedSlice = { index: this.index, values };
    const context = prepareContext(this.#canvas);
    getElement("slice-label").textContent = this.#displayedSlice ? this.study.slices[this.#displayedSlice.index] : "";
    getElement("display").textContent = `${this.display.label} · ${this.zoom.toFixed(1)}×`;
    if (!this.#displayedSlice) return;
    const [left, top] = this.#convertToScreen([0, 0]);
    const [right, bottom] = this.#convertToScreen(this.study.size);
    context.drawImage(
      this.windowedImage.render(this.#displayedSlice.values, this.display.range),
      left,
      top,
      right - left,
      bottom - top,
    );
    for (const { item, x, y, radius, label } of this.display.showMarkers ? this.#computeMarkers() : []) {
      drawMarker(context, x, y, radius, getItemState(item), { bold: item === this.#selectedItem, label });
    }
    if (this.#overlay && this.#selectedItem && this.display.showMarkers) {
      const { outlines, key_slice: keySlice, long_axis: longAxis } = this.#overlay;
      const { index } = this.#displayedSlice;
      const state = getItemState(this.#selectedItem);
      const convertPoint = (point) => this.#convertToScreen(point);
      drawOverlay(context, outlines[index] ?? [], index === keySlice ? longAxis : [], state, convertPoint);
    }
    if (this.#isAnnotating && this.#gesture) {
      drawMarker(context, ...this.#gesture.start, this.#gesture.distance, "lesion");
    }
  }
}
