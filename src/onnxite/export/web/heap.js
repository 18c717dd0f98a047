const PAGE_BYTES = 65536;

/** Blocks of the memory from `start` on, first fit. Only the thread that runs the model uses it. */
class Heap {
  #gaps = []; // [start, end], in order; none touches another or the top
  #sizes = new Map();
  #top;
  #reach;

  /** `reach(end)` makes the memory below `end` usable, and says whether it could. */
  constructor(start, reach) {
    this.#top = start;
    this.#reach = reach;
  }

  /** An address, or 0. */
  allocate(bytes) {
    const { ALIGNMENT } = MODEL.abi;
    const size = Math.max(Math.ceil(bytes / ALIGNMENT), 1) * ALIGNMENT;
    const at = this.#gaps.findIndex(([start, end]) => end - start >= size);
    const address = at < 0 ? this.#top : this.#gaps[at][0];
    if (at < 0) {
      if (!this.#reach(address + size)) return 0;
      this.#top += size;
    } else if ((this.#gaps[at][0] += size) === this.#gaps[at][1]) {
      this.#gaps.splice(at, 1);
    }
    this.#sizes.set(address, size);
    return address;
  }

  /** Says whether the block was one of this heap's. */
  free(address) {
    if (!this.#sizes.has(address)) return false;
    const gaps = this.#gaps;
    let [start, end] = [address, address + this.#sizes.get(address)];
    this.#sizes.delete(address);
    let at = gaps.findIndex((gap) => gap[0] > address);
    if (at < 0) at = gaps.length;
    if (gaps[at]?.[0] === end) end = gaps.splice(at, 1)[0][1];
    if (gaps[at - 1]?.[1] === start) start = gaps.splice(--at, 1)[0][0];
    if (end === this.#top) this.#top = start;
    else gaps.splice(at, 0, [start, end]);
    return true;
  }
}
