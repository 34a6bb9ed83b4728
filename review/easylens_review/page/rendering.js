// Canvas rendering: windowing of pixel values, and lesion markers.

const styles = getComputedStyle(document.documentElement);
const colors = new Map();

/** Return an item's display state: the reader's decision if there is one, otherwise its kind. */
export const getItemState = (item) => item.role ?? item.kind;

/** A grayscale or RGB image that is rendered again only when its values or window change. */
export class WindowedImage {
  constructor(width, height) {
    this.canvas = new OffscreenCanvas(width, height);
    this.image = new ImageData(width, height);
  }

  /** Return a canvas with `values` windowed to `range`, which is [black, white]. NaN renders as black. */
  render(values, range) {
    if (values !== this.values || range !== this.range) {
      const [black, white] = range;
      const gain = 255 / (white - black);
      const bytes = this.image.data;
      const channelCount = values.length / (bytes.length / 4);
      const channelStride = channelCount === 3 ? 1 : 0;
      for (
        let sourceIndex = 0, targetIndex = 0;
        targetIndex < bytes.length;
        sourceIndex += channelCount, targetIndex += 4
      ) {
        bytes[targetIndex] = (values[sourceIndex] - black) * gain;
        bytes[targetIndex + 1] = (values[sourceIndex + channelStride] - black) * gain;
        bytes[targetIndex + 2] = (values[sourceIndex + 2 * channelStride] - black) * gain;
        bytes[targetIndex + 3] = 255;
      }
      this.canvas.getContext("2d").putImageData(this.image, 0, 0);
      Object.assign(this, { values, range });
    }
    return this.canvas;
  }
}

/** Return a cleared 2-D context that draws in CSS pixels at the device's resolution. */
export function prepareContext(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((length) =>
    Math.round(length * devicePixelRatio)
  );
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d");
  context.reset();
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}

/** Return the radius of a sphere's cross-section at `offset` from its center, or 0 outside the sphere. */
export const computeSectionRadius = (diameter, offset) => Math.sqrt(Math.max((diameter / 2) ** 2 - offset ** 2, 0));

function setStrokeStyle(context, state, lineWidth) {
  if (!colors.has(state)) colors.set(state, styles.getPropertyValue(`--${state}`));
  context.strokeStyle = context.fillStyle = colors.get(state);
  context.lineWidth = lineWidth;
  context.setLineDash(state === "candidate" || state === "rejected" ? [4, 3] : []);
}

/** Draw a mask's `outlines` and its `longAxis`. `convertPoint` maps their points to the canvas. */
export function drawOverlay(context, outlines, longAxis, state, convertPoint) {
  for (const [polylines, style] of [[outlines, state], [[longAxis], "long-axis"]]) {
    setStrokeStyle(context, style, 1.2);
    for (const polyline of polylines) {
      context.beginPath();
      for (const point of polyline) context.lineTo(...convertPoint(point));
      context.stroke();
    }
  }
}

export function drawMarker(context, x, y, radius, state, { bold = false, label = "" } = {}) {
  setStrokeStyle(context, state, bold ? 2 : 1.2);
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
  context.stroke();
  context.font = "600 12px Inter, system-ui, sans-serif";
  context.fillText(label, x + 0.71 * radius + 3, y - 0.71 * radius - 3);
}

/** Return a function that converts wheel events to integer steps: one per mouse notch, fewer for a touchpad. */
export function createWheelStepCounter() {
  let accumulatedDelta = 0;
  return (event) => {
    accumulatedDelta += event.deltaMode ? 40 * Math.sign(event.deltaY) : event.deltaY;
    if (Math.abs(accumulatedDelta) < 30) return 0;
    const step = -Math.sign(accumulatedDelta);
    accumulatedDelta = 0;
    return step;
  };
}
