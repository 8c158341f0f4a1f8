// A program for E2B's JavaScript SDK. With the argument `plot` it uses the code interpreter too.
import assert from "node:assert/strict";
import http from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { Sandbox } from "e2b";

async function until(condition) {
  for (let tries = 0; !condition(); tries++) {
    assert.ok(tries < 600, `never: ${condition}`);
    await sleep(50);
  }
}

const metadata = { run: `a b&${Math.random()}` };
const box = await Sandbox.create({ envs: { A: "1" }, metadata });
assert.equal((await box.commands.run("echo $A$B; pwd", { envs: { B: "2" } })).stdout, "12\n/home/user\n");
await assert.rejects(box.commands.run("exit 3"), { exitCode: 3 });
await assert.rejects(box.commands.run("sleep 60", { timeoutMs: 500 }), { name: "TimeoutError" });
await assert.rejects(box.commands.run("id", { user: "root" }), /--allow root/);

const echo = await box.commands.run("cat", { background: true, stdin: true });
await echo.disconnect();
assert.ok((await box.commands.list()).some((each) => each.pid === echo.pid));
const again = await box.commands.connect(echo.pid);
await box.commands.sendStdin(echo.pid, "typed\n");
await until(() => again.stdout === "typed\n");
assert.equal(await again.kill(), true);

let screen = "";
const shell = await box.pty.create({ rows: 24, cols: 80, onData: (data) => (screen += Buffer.from(data)) });
await box.pty.resize(shell.pid, { rows: 30, cols: 100 });
await box.pty.sendInput(shell.pid, Buffer.from("stty size; exit\n"));
await shell.wait();
assert.match(screen, /30 100/);

assert.deepEqual([await box.files.makeDir("d"), await box.files.makeDir("d")], [true, false]);
const events = [];
const watch = await box.files.watchDir("d", (event) => events.push(`${event.type} ${event.name}`));
await box.files.write("d/page", "text");
await until(() => events.includes("write page"));
await watch.stop();
await box.files.write([{ path: "/tmp/1", data: new Uint8Array([0, 255]).buffer }, { path: "d/2", data: "2" }]);
assert.deepEqual(await box.files.read("/tmp/1", { format: "bytes" }), new Uint8Array([0, 255]));
await box.files.rename("d/2", "d/two");
assert.deepEqual((await box.files.list("d")).map((each) => [each.name, each.size]), [["page", 4], ["two", 1]]);
await box.files.remove("d/two");
assert.equal(await box.files.exists("d/two"), false);
await assert.rejects(box.files.read("absent"), /does not exist/);

const server = await box.commands.run("python3 -um http.server 8080", { background: true });
await until(() => server.stdout.includes("Serving"));
const headers = { host: box.getHost(8080), "e2b-traffic-access-token": box.trafficAccessToken };
const page = await new Promise((resolve) => http.get(`${process.env.E2B_SANDBOX_URL}/d/page`, { headers }, resolve));
assert.equal((await page.toArray()).join(""), "text");
await server.disconnect();

await box.setTimeout(100_000);
await box.pause();
const listed = await Sandbox.list({ query: { metadata } }).nextItems();
assert.deepEqual(listed.map((each) => [each.sandboxId, each.state]), [[box.sandboxId, "paused"]]);
assert.equal(await (await Sandbox.connect(box.sandboxId)).files.read("d/page"), "text");
await box.kill();
assert.equal(await box.isRunning(), false);

if (process.argv.includes("plot")) {
  const interpreter = await (await import("@e2b/code-interpreter")).Sandbox.create();
  await interpreter.runCode("import matplotlib.pyplot as plt");
  const drawn = await interpreter.runCode("plt.plot([1, 2]); plt.show()");
  assert.equal(Buffer.from(drawn.results[0].png, "base64").toString("latin1", 1, 4), "PNG");
  await interpreter.kill();
}
console.log("done");
