// Runs the trace processor of a build of Perfetto's UI, which expects to be in a web worker.
// Usage: node trace_processor.js FOLDER < requests > replies
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const folder = process.argv[2];
const requests = fs.readFileSync(0);
const worker = {
  console: { log: console.error, warn: console.error, error: console.error },
  location: { href: "worker:" },
  WorkerGlobalScope: class {},
  importScripts() {},
  XMLHttpRequest: class {
    open(method, url) {
      this.response = fs.readFileSync(path.join(folder, url));
    }
    send() {}
  },
  crypto, performance, setTimeout, TextDecoder, Uint8Array,
};
worker.self = worker;
vm.runInNewContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), worker);

const port = { postMessage: (reply) => process.stdout.write(reply) };
worker.onmessage({ data: port });
process.once("beforeExit", () => port.onmessage({ data: requests }));
