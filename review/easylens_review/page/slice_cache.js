// A cache of one study's slices. It prefetches, nearest first, as many as fit in MAX_CACHE_BYTES.

import { getPixelValues } from "./api.js";
import { showAlert } from "./dom.js";

const MAX_CACHE_BYTES = 500e6; // about 950 CT slices
const MAX_CONCURRENT_REQUESTS = 3; // leaves connections free for other requests
const PRIORITY_RADIUS = 16; // slices; more distant ones are fetched one at a time, and only while scrolling is idle
const IDLE_DELAY_MS = 250; // time since the last slice change after which scrolling is idle

export class SliceCache {
  #cache = new Map();
  #pendingIndices = new Set();
  #centerIndex = 0;
  #cacheRadius = 0; // slices to cache on each side of the center; 0 until a slice's size is known
  #isStopped = false;
  #idleTimer = null; // set while the reader is scrolling

  /** `onLoad` is called with the index of each slice that has been fetched. */
  constructor(studyIndex, sliceCount, onLoad) {
    Object.assign(this, { studyIndex, sliceCount, onLoad });
  }

  /** Return a slice's pixel values, or undefined if it is not cached. */
  getValues(index) {
    return this.#cache.get(index);
  }

  setCenterIndex(index) {
    this.#centerIndex = index;
    this.#isStopped = false;
    clearTimeout(this.#idleTimer);
    this.#idleTimer = setTimeout(() => {
      this.#idleTimer = null;
      this.#fetchNearest();
    }, IDLE_DELAY_MS);
    for (const cachedIndex of this.#cache.keys()) {
      if (Math.abs(cachedIndex - index) > this.#cacheRadius) this.#cache.delete(cachedIndex);
    }
    this.#fetchNearest();
  }

  stopPrefetching() {
    this.#isStopped = true;
  }

  #fetchNearest() {
    for (
      let step = 0;
      step <= 2 * this.#cacheRadius && this.#pendingIndices.size < MAX_CONCURRENT_REQUESTS && !this.#isStopped;
      step++
    ) {
      if (step > 2 * PRIORITY_RADIUS && (this.#idleTimer || this.#pendingIndices.size)) return;
      const index = this.#centerIndex + Math.ceil(step / 2) * (step % 2 ? 1 : -1);
      if (index >= 0 && index < this.sliceCount && !this.#cache.has(index) && !this.#pendingIndices.has(index)) {
        this.#fetchSlice(index);
      }
    }
  }

  async #fetchSlice(index) {
    this.#pendingIndices.add(index);
    try {
      const values = await getPixelValues(`studies/${this.studyIndex}/slices/${index}`);
      this.#cache.set(index, values);
      const capacity = Math.floor(MAX_CACHE_BYTES / values.byteLength);
      this.#cacheRadius = capacity >= this.sliceCount ? this.sliceCount : Math.floor(capacity / 2);
      if (!this.#isStopped) this.onLoad(index);
    } catch (error) {
      this.stopPrefetching();
      showAlert(error.message);
    }
    this.#pendingIndices.delete(index);
    this.#fetchNearest();
  }
}
