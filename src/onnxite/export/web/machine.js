const { Context, Slot, Table, Status } = MODEL.abi;
const WORD = 8;
const MOST_MEMORY = 2 ** 32 - PAGE_BYTES;
const JOB_BYTES = PAGE_BYTES;
const LEAST_MEMORY = MODEL.abi.FIRST_PAGES * PAGE_BYTES + JOB_BYTES;

/** A memory with its heap, and the instances of the code that run in it. */
class Machine {
  #memory;
  #limit;
  #heap = new Heap(LEAST_MEMORY, (end) => this.#reach(end));
  // For the pool's `malloc`. A spinning worker may not yet know that the memory has grown, so what
  // it reads first must lie in the part that has always been there.
  #jobs = new Heap(LEAST_MEMORY - JOB_BYTES, (end) => end <= LEAST_MEMORY);
  #buffer;
  #words;
  #exports;
  #workers = [];
  #mailboxes = [];
  #started = 0;
  #ended = null; // why nothing more can run
  table;

  constructor(limit) {
    this.#limit = limit;
    const [initial, maximum] = [LEAST_MEMORY / PAGE_BYTES, Math.floor(limit / PAGE_BYTES)];
    try {
      this.#memory = new WebAssembly.Memory({ initial, maximum, shared: true });
    } catch (cause) {
      const message = `cannot reserve ${limit} bytes, so try a lower maxMemory: ${cause.message}`;
      throw new Error(message, { cause });
    }
    this.#look();
  }

  #look() {
    this.#buffer = this.#memory.buffer;
    this.#words = new BigInt64Array(this.#buffer);
  }

  #reach(end) {
    const pages = Math.ceil((end - this.#buffer.byteLength) / PAGE_BYTES);
    if (pages <= 0) return true;
    if (end > this.#limit) return false;
    try {
      this.#memory.grow(pages);
    } catch {
      return false;
    }
    this.#look();
    return true;
  }

  #services() {
    return {
      js_allocate: (size) => this.#heap.allocate(Number(size)),
      malloc: (size) => this.#jobs.allocate(Number(size)),
      free: (address) => void (this.#jobs.free(address >>> 0) || this.free(address >>> 0)),
      js_fill_random: (address, size) => {
        const bytes = globalThis.crypto?.getRandomValues(new Uint8Array(size));
        if (bytes) this.view(Uint8Array, address >>> 0, size).set(bytes);
        return bytes ? 1 : 0;
      },
      js_start_thread: (task, argument) => {
        const mail = this.#mailboxes[this.#started++];
        Atomics.store(mail, Mail.ARGUMENT, argument);
        Atomics.store(mail, Mail.FUNCTION, task);
        Atomics.notify(mail, Mail.FUNCTION);
        return 1;
      },
      js_check_workers: () => {
        if (this.#mailboxes.some((mail) => Atomics.load(mail, Mail.FAILED))) {
          throw new Error("a worker failed");
        }
      },
    };
  }

  async start(module, threads) {
    this.#exports = (await instantiate(module, this.#memory, this.#services())).exports;
    this.table = Number(this.#exports[MODEL.abi.RUNTIME_TABLE]());
    const { STACK_BYTES } = MODEL.abi;
    const tasks = Array.from({ length: threads - 1 }, () => ({
      module,
      memory: this.#memory,
      stackTop: this.allocate(STACK_BYTES, "a thread's stack") + STACK_BYTES,
      mailbox: this.record(Mail.LENGTH),
    }));
    const hire = async (task) => {
      const worker = await startWorker(task);
      if (!worker) return;
      this.#workers.push(worker);
      this.#mailboxes.push(this.view(Int32Array, task.mailbox, Mail.LENGTH));
    };
    await Promise.all(tasks.map(hire));
  }

  get threads() {
    return 1 + this.#workers.length;
  }

  outOfMemory(what, bytes) {
    return new Error(`out of memory: ${what} needs ${bytes} bytes, with maxMemory at ${this.#limit}`);
  }

  allocate(bytes, what) {
    const address = this.#heap.allocate(bytes);
    if (!address) throw this.outOfMemory(what, bytes);
    return address;
  }

  free(address) {
    this.#heap.free(address);
  }

  /** So many words, all zero. */
  record(words) {
    const address = this.allocate(words * WORD, "a record");
    this.view(Uint8Array, address, words * WORD).fill(0);
    return address;
  }

  /** A context or a keeper, with `more` words after its slots. */
  context(slots, more = 0) {
    const address = this.record(Context.SLOTS + slots * Slot.WORDS + more);
    this.set(address, Context.MAX_MEMORY, this.#limit);
    return address;
  }

  slot(context, number, field) {
    return this.get(context, Context.SLOTS + number * Slot.WORDS + field);
  }

  view(Type, address, length) {
    return new Type(this.#buffer, address, length);
  }

  get(record, position) {
    return Number(this.#words[record / WORD + position]);
  }

  set(record, position, value) {
    this.#words[record / WORD + position] = BigInt(value);
  }

  /** A function of the runtime's table. */
  call(position, ...words) {
    const functions = this.#exports.__indirect_function_table;
    return Number(functions.get(this.get(this.table, position))(...words.map(BigInt)));
  }

  /** The model's function, which gives a status. A trap leaves the pool in no known state. */
  enter(...words) {
    try {
      return Number(this.#exports[MODEL.abi.ENTRY](...words.map(BigInt)));
    } catch (cause) {
      this.end(`the model's code failed, and it must be loaded again: ${cause.message}`);
      throw new Error(this.#ended, { cause });
    }
  }

  get hasEnded() {
    return this.#ended !== null;
  }

  check() {
    if (this.hasEnded) throw new Error(this.#ended);
  }

  end(why) {
    this.#ended ??= why;
    for (const worker of this.#workers.splice(0)) worker.terminate();
    this.#memory = this.#buffer = this.#words = this.#exports = this.#mailboxes = null;
  }
}
