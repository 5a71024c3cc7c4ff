-- Fails fast, watches for leaks, and keeps a file for Prometheus.
local mp = require("moonpool")

return mp.policy({
  use = { mp.use("serving"), mp.use("leak_watch:seconds=0.5"), mp.use("prometheus:file=gpu.prom,seconds=15") },
})
