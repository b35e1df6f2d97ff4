// Draws one slice with its heatmap, and turns pointer input into scrolling, windowing, panning and zooming.
const VIEWPORT_TOOLS = { scroll: "Scroll", window: "Window", pan: "Pan", zoom: "Zoom" };
const DRAG_PIXELS_PER_SLICE = 8;
const WHEEL_PIXELS_PER_SLICE = 40;
const DRAG_PIXELS_PER_DOUBLING = 200; // Of the zoom, or of the window's width.
const MAX_ZOOM = 16;

const clampNumber = (value, min, max) => Math.min(Math.max(value, min), max);

// Sets the canvas's resolution to that of its box on the screen, clears it, and returns its context in CSS pixels.
function prepareCanvas(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  const resolution = { width: Math.round(width * devicePixelRatio), height: Math.round(height * devicePixelRatio) };
  if (canvas.width !== resolution.width || canvas.height !== resolution.height) Object.assign(canvas, resolution);
  const context = canvas.getContext("2d");
  context.reset();
  context.scale(devicePixelRatio, devicePixelRatio);
  return { context, width, height };
}

class Viewport {
  tool = "scroll";
  zoom = 1;
  pan = { x: 0, y: 0 };
  canvas = createElement("canvas", { role: "img", "aria-label": "The scan" });
  #sliceCanvas = createElement("canvas");
  #scrolledSlices = 0; // The fraction of a slice that has been scrolled but not yet applied.

  // `onScroll(sliceCount)` and `onWindow(widthFactor, levelShift)` change the viewer's state. `levelShift` is a
  // fraction of the window's width. `onTransform()` follows a change of `zoom` or `pan`.
  constructor({ onScroll, onWindow, onTransform }) {
    Object.assign(this, { onScroll, onWindow, onTransform });
    this.canvas.oncontextmenu = (event) => event.preventDefault();
    this.canvas.onpointerdown = (event) => this.#startDrag(event);
    this.canvas.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
  }

  resetTransform() {
    Object.assign(this, { zoom: 1, pan: { x: 0, y: 0 } });
  }

  // Draws `values`, of the [height, width, channels] `shape`, from black to white across `window`. Without `values`,
  // the canvas is blank. `heatmap` is an image or null. `aspectRatio` is a pixel's height divided by its width.
  drawSlice({ values, shape: [rowCount, columnCount, channelCount], aspectRatio, window, heatmap, opacity }) {
    const { context, width, height } = prepareCanvas(this.canvas);
    if (!values) return;
    const imageData = new ImageData(columnCount, rowCount);
    const pixels = imageData.data;
    const [blackLevel, whiteLevel] = window;
    const gain = 255 / (whiteLevel - blackLevel);
    const channelStride = channelCount === 1 ? 0 : 1;
    for (let source = 0, target = 0; source < values.length; source += channelCount, target += 4) {
      pixels[target] = (values[source] - blackLevel) * gain;
      pixels[target + 1] = (values[source + channelStride] - blackLevel) * gain;
      pixels[target + 2] = (values[source + 2 * channelStride] - blackLevel) * gain;
      pixels[target + 3] = 255;
    }
    Object.assign(this.#sliceCanvas, { width: columnCount, height: rowCount }).getContext("2d").putImageData(imageData, 0, 0);
    const scale = this.zoom * Math.min(width / columnCount, height / (aspectRatio * rowCount));
    const [boxWidth, boxHeight] = [scale * columnCount, scale * aspectRatio * rowCount];
    const box = [(width - boxWidth) / 2 + this.pan.x, (height - boxHeight) / 2 + this.pan.y, boxWidth, boxHeight];
    context.imageSmoothingQuality = scale < 1 ? "high" : "low";
    // The colors of several sequences would look like those of the heatmap.
    if (heatmap && opacity && channelCount > 1) context.filter = "grayscale(1)";
    context.drawImage(this.#sliceCanvas, ...box);
    context.filter = "none";
    context.globalAlpha = opacity;
    if (heatmap) context.drawImage(heatmap, ...box);
  }

  #startDrag(startEvent) {
    const tool = startEvent.button === 2 ? "window" : startEvent.button === 1 || startEvent.shiftKey ? "pan" : this.tool;
    let previousEvent = startEvent;
    this.canvas.setPointerCapture(startEvent.pointerId);
    this.canvas.onpointermove = (event) => {
      if (event.pointerId !== startEvent.pointerId) return;
      const [deltaX, deltaY] = [event.clientX - previousEvent.clientX, event.clientY - previousEvent.clientY];
      previousEvent = event;
      // On a touch screen, a vertical drag scrolls the page.
      if (tool === "scroll") this.#scrollSlices((event.pointerType === "touch" ? deltaX : deltaY) / DRAG_PIXELS_PER_SLICE);
      if (tool === "window") this.onWindow(2 ** (deltaX / DRAG_PIXELS_PER_DOUBLING), deltaY / DRAG_PIXELS_PER_DOUBLING / 2);
      if (tool === "zoom") this.#multiplyZoom(2 ** (-deltaY / DRAG_PIXELS_PER_DOUBLING));
      if (tool === "pan") {
        this.pan = { x: this.pan.x + deltaX, y: this.pan.y + deltaY };
        this.onTransform();
      }
    };
    this.canvas.onlostpointercapture = () => {
      this.canvas.onpointermove = null;
    };
  }

  #handleWheel(event) {
    event.preventDefault();
    // One notch of a mouse wheel is one slice. A touchpad sends many smaller events.
    const step = event.deltaMode ? Math.sign(event.deltaY) : clampNumber(event.deltaY / WHEEL_PIXELS_PER_SLICE, -1, 1);
    if (event.ctrlKey) this.#multiplyZoom(1.2 ** -step);
    else this.#scrollSlices(step);
  }

  #scrollSlices(step) {
    this.#scrolledSlices = step * this.#scrolledSlices < 0 ? step : this.#scrolledSlices + step;
    const sliceCount = Math.trunc(this.#scrolledSlices);
    this.#scrolledSlices -= sliceCount;
    if (sliceCount) this.onScroll(sliceCount);
  }

  #multiplyZoom(factor) {
    const zoom = clampNumber(this.zoom * factor, 0.5, MAX_ZOOM);
    this.pan = { x: (this.pan.x * zoom) / this.zoom, y: (this.pan.y * zoom) / this.zoom };
    this.zoom = zoom;
    this.onTransform();
  }
}
