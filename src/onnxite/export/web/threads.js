// A worker cannot start while its parent is busy, so all start as the model loads. Each imports
// this very module, and sleeps until the pool gives it a function through its mailbox.

const WORKER_NAME = "onnxite-worker";
const Mail = { FUNCTION: 0, ARGUMENT: 1, FAILED: 2, LENGTH: 3 };
const MOST_THREADS = 64;
const MOST_DEFAULT_THREADS = 4;

function canUseThreads() {
  return IS_NODE || (globalThis.crossOriginIsolated === true && typeof Worker === "function");
}

async function defaultThreads() {
  const cores = IS_NODE
    ? (await nodeModule("os")).availableParallelism()
    : globalThis.navigator?.hardwareConcurrency;
  return Math.min(cores ?? 1, MOST_DEFAULT_THREADS);
}

/** An instance with what any thread may call. `own` is what only the model's caller may. */
function instantiate(module, memory, own = {}) {
  const cell = (address) => new Int32Array(memory.buffer, address >>> 0, 1);
  const provided = {
    memory,
    js_microseconds: () => BigInt(Math.floor(performance.now() * 1000)),
    js_wait: (address, seen) => void Atomics.wait(cell(address), 0, seen),
    js_notify: (address) => void Atomics.notify(cell(address), 0),
    ...own,
  };
  const env = {};
  for (const { name } of WebAssembly.Module.imports(module)) {
    const refuse = () => {
      throw new Error(`a worker called ${name}`);
    };
    env[name] = provided[name] ?? (/^js_|alloc$|^free$/.test(name) ? refuse : mathFunction(name));
  }
  return WebAssembly.instantiate(module, { env });
}

async function serve({ module, memory, stackTop, mailbox }, reply) {
  const instance = await instantiate(module, memory).catch(() => null);
  reply(instance !== null);
  if (!instance) return;
  const { __stack_pointer: stack, __indirect_function_table: functions } = instance.exports;
  const mail = new Int32Array(memory.buffer, mailbox, Mail.LENGTH);
  stack.value = stackTop;
  Atomics.wait(mail, Mail.FUNCTION, 0);
  try {
    functions.get(Atomics.load(mail, Mail.FUNCTION))(BigInt(mail[Mail.ARGUMENT] >>> 0));
  } catch (error) {
    Atomics.store(mail, Mail.FAILED, 1);
    throw error;
  }
}

/** A worker that is ready to serve, or null: a page's policy may forbid them. */
async function startWorker(task) {
  let worker;
  const isReady = await new Promise((resolve, reject) => {
    if (!IS_NODE) {
      worker = new Worker(import.meta.url, { type: "module", name: WORKER_NAME });
      worker.onmessage = (event) => resolve(event.data);
      worker.onerror = worker.onmessageerror = reject;
      return worker.postMessage(task);
    }
    const start = ({ Worker }) => {
      const workerData = { [WORKER_NAME]: import.meta.url, task };
      worker = new Worker(new URL(import.meta.url), { workerData, execArgv: [] });
      worker.once("message", resolve).on("error", reject).once("exit", reject);
    };
    nodeModule("worker_threads").then(start).catch(reject);
  }).catch(() => false);
  if (isReady) worker.unref?.();
  else worker?.terminate();
  return isReady ? worker : null;
}

if (IS_NODE) {
  nodeModule("worker_threads").then(({ workerData, parentPort }) => {
    if (workerData?.[WORKER_NAME]) serve(workerData.task, (x) => parentPort.postMessage(x));
  });
} else if (globalThis.name === WORKER_NAME && typeof document === "undefined") {
  globalThis.onmessage = (event) => serve(event.data, (x) => postMessage(x));
}
