local policy = require("spec.support.policy")
local shell = require("spec.support.shell")
local upload = require("moonpool.writer.upload")

describe("an upload", function()
  local folder
  before_each(function()
    folder = shell.folder()
    shell.write(
      folder .. "/job.lua",
      policy.source([[reports = { ["note.txt"] = function() return "hello" end },
      use = { mp.use("oom_observer",
        mp.options { reports = "note.txt", remote = "", overwrite = false, timeout = 30 }) }]])
    )
  end)
  after_each(function()
    shell.remove(folder)
  end)

  -- Gives what is logged by a job that runs out of memory, with a new local folder each time.
  local function run_out(options, environment)
    local command = "%s MOONPOOL_RUN_NAME='my run' RANK=0 %s/bin/moonpool replay spec/data/format1.pickle "
      .. "--capacity 20MiB --out $(mktemp -d -p %s) --policy %s"
    local result =
      shell.run(command:format(environment or "", shell.BUILD, folder, shell.quote(folder .. "/job.lua:" .. options)))
    assert.equal(1, result.status, result.err)
    return result.err, result.out
  end

  it("keeps a file's base name under the remote folder, with one slash", function()
    for remote, expected in pairs({
      ["s3://bucket//a/"] = "s3://bucket/a/f.txt",
      ["gs:///b"] = "gs://b/f.txt",
      ["store:"] = "store:f.txt",
      ["/mnt/"] = "/mnt/f.txt",
    }) do
      assert.equal(expected, upload.destination(remote, "/tmp/run/f.txt"))
    end
  end)

  it("goes to a folder, the pickle first, and uses no shell", function()
    local log = run_out(("remote=%s/$(false); {run_name}"):format(folder))
    assert.matches("uploaded [^\n]+/rank0_oom_snapshot.pickle\n.*uploaded [^\n]+/rank0_oom_note.txt", log)
    assert.equal("hello", shell.read(folder .. "/$(false); my run/rank0_oom_note.txt"))
  end)

  it("to a folder replaces nothing without overwrite, and leaves nothing hidden", function()
    local remote = ("remote=%s/far"):format(folder)
    run_out(remote)
    shell.write(folder .. "/far/rank0_oom_note.txt", "precious")
    assert.equal(2, select(2, run_out(remote):gsub("it exists, and overwrite is off", "")))
    assert.equal("precious", shell.read(folder .. "/far/rank0_oom_note.txt"))
    run_out(remote .. ",overwrite=true")
    assert.equal("hello", shell.read(folder .. "/far/rank0_oom_note.txt"))
    assert.equal("rank0_oom_note.txt\nrank0_oom_snapshot.pickle\n", shell.must(("ls -A %s/far"):format(folder)))
  end)

  it("of the latest dump takes the place of the one before it", function()
    local gpu = require("moonpool.spec").device({
      out = folder,
      capacity = "20MiB",
      policy = "oom_observer:filename=oom,burst=1,reports=[trace_plot.html],remote=far",
    })
    for _ = 1, 3 do
      gpu:try_alloc("30MiB")
      gpu.machine:await_files()
    end
    assert.equal(
      "oom_3_snapshot.pickle oom_3_trace_plot.html oom_snapshot.pickle oom_trace_plot.html\n",
      shell.must(("LC_ALL=C ls -A %s/far | xargs"):format(folder))
    )
  end)

  it("that hangs is ended, and one without rclone is logged", function()
    shell.must(
      ("mkdir %s/bin && cd %s/bin && printf '#!/bin/sh\\nexec /bin/sleep 60\\n' >rclone && chmod +x rclone"):format(
        folder,
        folder
      )
    )
    local log = run_out("remote=there,timeout=0.2", ("PATH=%s/bin:$PATH"):format(folder))
    assert.equal(2, select(2, log:gsub("cannot upload [^\n]+: rclone: it ran out of time", "")))
    assert.matches("cannot upload [^\n]+: rclone: No such file", run_out("remote=there", "PATH=/nonexistent"))
  end)

  local function refused(variables)
    local environment = 'env -i PATH="$PATH" HOME=%s AWS_EC2_METADATA_DISABLED=true AWS_ACCESS_KEY_ID=key '
      .. "AWS_SECRET_ACCESS_KEY=secret %s python3 spec/lua/writer/refusing_s3.py env"
    return run_out("remote=s3://bucket", environment:format(folder, variables))
  end

  it("to S3 is signed for the region that AWS's own tools would choose, unless rclone is given one", function()
    assert.equal("us-east-1", select(2, refused("")))
    shell.must(("mkdir %s/.aws"):format(folder))
    shell.write(
      folder .. "/.aws/config",
      "[sso-session far]\nregion = none\n[default]\n# region = old\nregion = ca-central-1\r\n"
        .. "[profile far]\ns3 =\n  region = nested\nregion=sa-east-1 ; the nearest\n"
    )
    shell.write(folder .. "/other", "[default]\nregion = ap-south-1")
    for variables, region in pairs({
      ["AWS_REGION="] = "ca-central-1",
      ["AWS_PROFILE=far"] = "sa-east-1",
      [("AWS_CONFIG_FILE=%s/other"):format(folder)] = "ap-south-1",
      ["AWS_DEFAULT_REGION=eu-west-2"] = "eu-west-2",
      ["AWS_DEFAULT_REGION=eu-west-2 AWS_REGION=eu-west-1"] = "eu-west-1",
      ["AWS_REGION=eu-west-1 RCLONE_S3_REGION=auto"] = "auto",
    }) do
      assert.equal(region, select(2, refused(variables)))
    end
  end)

  it("takes an empty endpoint for none, and quotes the others", function()
    local function remote(variables)
      return require("moonpool.writer.s3").remote(function(name)
        return variables[name]
      end)
    end
    assert.equal(
      ":s3,env_auth=true,provider=AWS,region='cn-north-1':",
      remote({ AWS_ENDPOINT_URL = "", AWS_REGION = "cn-north-1" })
    )
    assert.equal(
      ":s3,env_auth=true,provider=Other,endpoint='a''b':",
      remote({ AWS_ENDPOINT_URL_S3 = "", AWS_ENDPOINT_URL = "a'b" })
    )
  end)

  it("that S3 refuses is logged with the cause", function()
    assert.matches("cannot upload s3://bucket/rank0_oom_snapshot.pickle: rclone: [^\n]*Forbidden", (refused("")))
  end)

  it("reaches an S3 server, and replaces nothing there without overwrite", function()
    local server = shell.BUILD .. "/tools/env/bin/rclone" -- Debian's is too old to serve S3.
    if not io.open(server) then return pending("needs the server that make lint installs") end
    local start = "mkdir -p %s/s3/bucket; %s serve s3 --config /dev/null --addr 127.0.0.1:0 "
      .. "--auth-key key,secret %s/s3 >%s/log 2>&1 & echo $!"
    local pid = shell.must(start:format(folder, server, folder, folder))
    finally(function()
      shell.run("kill " .. pid)
    end)
    local await = "for i in $(seq 100); do grep -o '127.0.0.1:[0-9]*' %s/log && exit; sleep 0.1; done; exit 1"
    local port = shell.must(await:format(folder)):match(":(%d+)")
    local environment = "env -u AWS_CA_BUNDLE -u AWS_PROFILE -u AWS_ENDPOINT_URL_S3 "
      .. "AWS_EC2_METADATA_DISABLED=true AWS_ACCESS_KEY_ID=key "
      .. "AWS_SECRET_ACCESS_KEY=secret RCLONE_CONFIG=/dev/null NO_PROXY=127.0.0.1 "
      .. "AWS_REGION=eu-west-1 AWS_ENDPOINT_URL=http://127.0.0.1:"
      .. port

    local remote = "remote=s3://bucket/{run_name}/traces"
    assert.matches("uploaded s3://bucket/my run/traces/rank0_oom_snapshot.pickle", run_out(remote, environment))
    local stored = folder .. "/s3/bucket/my run/traces/rank0_oom_snapshot.pickle"
    assert.equal(1, require("moonpool.snapshot").open(stored).tree.moonpool.format)
    assert.equal(2, select(2, run_out(remote, environment):gsub("it exists, and overwrite is off", "")))
    assert.equal(2, select(2, run_out(remote .. ",overwrite=true", environment):gsub("uploaded s3", "")))
  end)
end)
