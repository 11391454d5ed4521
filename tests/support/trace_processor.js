// Runs the trace processor from a build of Perfetto's UI under Node.js. It expects to run in a web
// worker, so this gives it a minimal imitation of one. Requests and replies are protobuf streams.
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
// Send the requests once the event loop is idle, which means that the WebAssembly has loaded.
process.once("beforeExit", () => port.onmessage({ data: requests }));
