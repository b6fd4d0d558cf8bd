// Runs an app on React Native ExecuTorch's published JavaScript. What is native goes to Python:
// a line of JSON on stdout for each call, and one on stdin for its answer.
const fs = require('fs');
const [app, script] = process.argv.slice(2);

function native(name, ...args) {
  const line = JSON.stringify([name, args], (_, x) =>
    typeof x === 'bigint' ? Number(x) : ArrayBuffer.isView(x) ? Array.from(x) : x);
  for (let rest = Buffer.from(`${line}\n`); rest.length; ) {
    try {
      rest = rest.subarray(fs.writeSync(1, rest));
    } catch (error) {
      if (error.code !== 'EAGAIN') throw error; // the pipe is full, and Node does not wait
    }
  }
  const chunks = [];
  do {
    const chunk = Buffer.alloc(1 << 16);
    chunks.push(chunk.subarray(0, fs.readSync(0, chunk)));
    if (!chunks.at(-1).length) process.exit(1);
  } while (chunks.at(-1).at(-1) !== 10);
  return JSON.parse(Buffer.concat(chunks));
}

const KINDS = { float32: Float32Array, uint8: Uint8Array, int64: BigInt64Array };
function createTensor(shape, dtype) {
  const numel = shape.reduce((a, b) => a * b, 1);
  const self = {
    shape, dtype, numel, data: new KINDS[dtype](numel), dispose() {},
    setData(values) {
      if (values.length !== numel) throw new Error(`${values.length} values for [${shape}]`);
      self.data.set(values);
      return self;
    },
    getData: (into) => (into.set(self.data), into),
    copyTo: (other) => other.setData(self.data),
    through: (f, ...args) => f(self, ...args),
    throughIf: (wanted, f, ...args) => (wanted ? f(self, ...args) : self),
  };
  return self;
}

const filling = (name) => (from, to, option) => to.setData(native(name, from, to.shape, option ?? null));
globalThis.__rnexecutorch_jsi__ = {
  createTensor,
  getExecuTorchRegisteredBackends: () => ['XnnpackBackend'],
  loadModel: (path) => ({
    schema: native('schema', path),
    execute: (method, inputs, outputs) =>
      native('execute', path, method, inputs, outputs.map((each) => each.shape))
        .map((values, at) => outputs[at].setData(values)),
    dispose() {},
  }),
  cv: { resize: filling('resize'), toChannelsFirst: filling('channels_first'), normalize: filling('normalize') },
  math: { softmax: filling('softmax') },
  nlp: {
    loadTokenizer: (path) => ({
      encode: (text) => Int32Array.from(native('encode', path, text)),
      decode: (ids) => native('decode', path, ids),
      dispose() {},
    }),
  },
  llm: {
    createLLMRunner: () => ({
      prefill: (prompt) => native('prefill', prompt),
      generate: (prompt, config, onToken) => (native('generate', prompt, config).forEach((x) => onToken(x)), {}),
      reset: (position) => native('reset', position ?? 0),
      getKVCacheState: () => native('cache'),
      stop() {},
      dispose() {},
    }),
  },
};

const OTHERS = {
  'react': {},
  'react-native': { Platform: { OS: 'android' }, NativeModules: {}, TurboModuleRegistry: { get() {} } },
  'react-native-blob-util': { fs: { dirs: {}, readFile: async (...args) => fs.readFileSync(...args) } },
  'react-native-worklets': {
    createWorkletRuntime() {},
    runOnRuntimeAsync: async (_, f, ...args) => f(...args),
    scheduleOnRN: (f, ...args) => f(...args),
  },
};
const bundle = require(require.resolve('esbuild', { paths: ['.'] })).buildSync({
  stdin: { contents: `${app}\nexport * as rne from 'react-native-executorch';`, loader: 'tsx', resolveDir: '.' },
  bundle: true, format: 'cjs', write: false, external: Object.keys(OTHERS), logLevel: 'error',
});
const loaded = {};
new Function('module', 'require', bundle.outputFiles[0].text)(loaded, (name) => OTHERS[name]);
const AsyncFunction = (async () => {}).constructor;
new AsyncFunction('app', 'given', script)(loaded.exports, native('given')).then(
  (result) => native('done', result),
  (error) => native('done', { error: error.message, code: error.code }),
);
