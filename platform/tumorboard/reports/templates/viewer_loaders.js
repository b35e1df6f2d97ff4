// Loads a study's pixels and overlays in the background, starting with what is on screen.
const PIXEL_ARRAY_TYPES = { uint8: Uint8Array, uint16: Uint16Array, float32: Float32Array };
const MAX_PIXEL_CACHE_BYTES = 2 ** 29;
const MAX_PIXEL_PREFETCHES = 3; // A browser opens at most 6 connections to a server.
const MAX_PIXEL_REQUESTS = 5;
const MAX_CACHED_OVERLAYS = 160;
const SCROLL_PAUSE_MS = 150; // Overlays wait for this pause, so that scrolling has the processor and the network.
const SLOW_OVERLAY_DELAY_MS = 300; // Scrolling past a slice does not start its slow overlay.
const RETRY_DELAY_MS = 2000;

const isTransientError = (error) => error.status === undefined || error.status === 503;

// Caches the pixels of slices. `fetchSlice(slice)` returns a Response, and `onChange(slice)` follows each result.
class PixelLoader {
  #results = new Map(); // By slice: { values } or { error }.
  #pendingSlices = new Set();
  #queue = [];

  constructor(fetchSlice, onChange) {
    Object.assign(this, { fetchSlice, onChange });
  }

  getResult(slice) {
    return this.#results.get(slice);
  }

  // Loads `slices` in order, as many as fit in MAX_PIXEL_CACHE_BYTES, and evicts all others.
  setPriorities(slices) {
    let byteCount = 0;
    this.#queue = slices.filter(({ shape, dtype }, index) => {
      byteCount += shape[0] * shape[1] * shape[2] * PIXEL_ARRAY_TYPES[dtype].BYTES_PER_ELEMENT;
      return index === 0 || byteCount <= MAX_PIXEL_CACHE_BYTES;
    });
    const retainedSlices = new Set(this.#queue);
    for (const slice of this.#results.keys()) if (!retainedSlices.has(slice)) this.#results.delete(slice);
    this.#startRequests();
  }

  #startRequests() {
    for (const [index, slice] of this.#queue.entries()) {
      if (this.#results.has(slice) || this.#pendingSlices.has(slice)) continue;
      if (this.#pendingSlices.size >= (index === 0 ? MAX_PIXEL_REQUESTS : MAX_PIXEL_PREFETCHES)) return;
      this.#loadSlice(slice);
    }
  }

  async #loadSlice(slice) {
    this.#pendingSlices.add(slice);
    try {
      const buffer = await (await this.fetchSlice(slice)).arrayBuffer();
      this.#results.set(slice, { values: new PIXEL_ARRAY_TYPES[slice.dtype](buffer) });
      this.onChange(slice);
    } catch (error) {
      this.#results.set(slice, { error });
      this.onChange(slice);
      if (isTransientError(error)) {
        await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
        this.#results.delete(slice);
      }
    }
    this.#pendingSlices.delete(slice);
    this.#startRequests();
  }
}

// Caches overlays, and requests one at a time. A request has a unique `key` and the flag `isSlow`.
// `fetchOverlay(request, signal)` returns a Response, and `onChange(result)` follows each result.
class OverlayLoader {
  #results = new Map(); // By key: the server's overlay with its decoded `image`, or { error }.
  #queue = [];
  #pending = null;
  #timer = 0;
  #pauseEndTime = 0;

  constructor(fetchOverlay, onChange) {
    Object.assign(this, { fetchOverlay, onChange });
  }

  getResult(request) {
    return this.#results.get(request.key);
  }

  // Loads `requests` in order. A slow request in progress that is not among them is aborted, which stops the server.
  setPriorities(requests) {
    this.#queue = requests;
    this.#pauseEndTime = performance.now() + SCROLL_PAUSE_MS;
    const pendingRequest = this.#pending?.request;
    if (pendingRequest?.isSlow && !requests.some(({ key }) => key === pendingRequest.key)) this.#pending.controller.abort();
    this.#scheduleRequest(0);
  }

  clearErrors() {
    for (const [key, { error }] of this.#results) if (error) this.#results.delete(key);
  }

  #scheduleRequest(minDelayMs) {
    clearTimeout(this.#timer);
    const request = this.#queue.find(({ key }) => !this.#results.has(key));
    if (!request || this.#pending) return;
    const delayMs = Math.max(minDelayMs, this.#pauseEndTime - performance.now(), request.isSlow ? SLOW_OVERLAY_DELAY_MS : 0);
    this.#timer = setTimeout(() => this.#loadOverlay(request), delayMs);
  }

  async #loadOverlay(request) {
    const controller = new AbortController();
    this.#pending = { request, controller };
    let result = null;
    try {
      const overlay = await (await this.fetchOverlay(request, controller.signal)).json();
      const image = createElement("img", { src: `data:image/png;base64,${overlay.png}`, alt: overlay.caption });
      await image.decode();
      result = { ...overlay, png: null, image };
    } catch (error) {
      if (!isTransientError(error)) result = { error };
    }
    this.#pending = null;
    if (result) {
      this.#results.set(request.key, result);
      if (this.#results.size > MAX_CACHED_OVERLAYS) this.#results.delete(this.#results.keys().next().value);
      this.onChange(result);
    }
    this.#scheduleRequest(result || controller.signal.aborted ? 0 : RETRY_DELAY_MS);
  }
}
