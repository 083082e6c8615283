import json
import subprocess
from http.server import BaseHTTPRequestHandler

import pytest

from airflow_provider_konduktor import ResultError, render
from sandbox import conda
from tests.support.jobs import HOLD, pod_of, task
from tests.support.web import serving


def test_every_ranks_files_go_to_one_folder_and_files_with_the_same_name_are_all_kept(launcher, s3):
    run = """
        cd $KONDUKTOR_OUTPUT_DIR; mkdir shards; echo $RANK > "shards/$RANK é"; echo same > same
        echo $RANK > log
        echo "{\\"rank\\": $RANK}" > result.json; ln -s /etc/group link; ln -s nothing dangling
    """
    done = launcher(s3)(run, num_nodes=2).wait()
    assert done.result == {"rank": 0}
    assert s3.texts(done.output_uri) == {
        "shards/0 é": "0\n",
        "shards/1 é": "1\n",
        "same": "same\n",
        "log": "0\n",
        "rank-1/log": "1\n",
        "rank-1/result.json": '{"rank": 1}\n',
        "link": "root:x:0:\n",
        "result.json": '{"rank": 0}\n',
    }


SAME_NAMES = """
    cd $KONDUKTOR_OUTPUT_DIR; echo "all from $RANK" > all.txt; echo same > same.txt; echo $RANK > own-$RANK
    [ $RANK = 0 ] || for i in 1 2 3 4 5 6 7 8; do echo "part $i from $RANK" > part$i.txt; done
"""


def written_by(ranks):
    """Return the name and text of each file that SAME_NAMES writes on these ranks."""
    files = {("same.txt", "same\n")}
    for rank in ranks:
        files |= {("all.txt", f"all from {rank}\n"), (f"own-{rank}", f"{rank}\n")}
        files |= {(f"part{i}.txt", f"part {i} from {rank}\n") for i in range(1, 9) if rank}
    return sorted(files)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "ranks"),
    [({"num_nodes": 4}, 4), ({"num_nodes": 3, "job_config": {"completions": 5}}, 5)],
    ids=["ranks", "a queue"],
)
def test_pods_that_upload_at_once_lose_no_file_and_store_none_twice(launcher, s3, keys, ranks):
    done = launcher(s3)(SAME_NAMES, **keys).wait()
    stored = s3.texts(done.output_uri)
    assert sorted((name.rpartition("/")[2], text) for name, text in stored.items()) == written_by(
        range(ranks)
    )
    assert {"all.txt", "part1.txt", "same.txt", *(f"own-{rank}" for rank in range(ranks))} <= stored.keys()
    assert [name for name in stored if "/" in name and not stored[name].endswith(f"from {name[5]}\n")] == []
    # Each item of a work queue keeps one marker, which shows that it has finished.
    markers = [name for name in s3.names("outputs") if "/whole-" in name]
    assert len(markers) == (ranks if "completions" in keys.get("job_config", ()) else 0)
    assert len(s3.names("outputs")) == len(stored) + len(markers)


@pytest.mark.slow
def test_large_files_of_one_size_odd_names_and_a_ranks_own_folder_are_kept_apart(launcher, s3):
    run = """
        cd $KONDUKTOR_OUTPUT_DIR; { yes | head -c 6000000; echo $RANK; } > large; echo $RANK > '# a
b'
        echo $RANK > log; [ $RANK = 1 ] || { mkdir rank-1; echo "for 1" > rank-1/log; }
    """
    done = launcher(s3)(run, num_nodes=2, envs={"RCLONE_S3_UPLOAD_CUTOFF": "5M"}).wait()
    assert {name: text[-6:].removeprefix("y\ny\n") for name, text in s3.texts(done.output_uri).items()} == {
        **dict.fromkeys(("large", "# a\nb", "log"), "0\n"),
        **dict.fromkeys(("rank-1/large", "rank-1/# a\nb", "rank-1/rank-1/log"), "1\n"),
        "rank-1/log": "for 1\n",
    }


@pytest.mark.slow
def test_a_work_queue_has_the_files_of_each_items_last_attempt(launcher, s3):
    run = """
        echo "attempt $RESTART_ATTEMPT" > $KONDUKTOR_OUTPUT_DIR/from-$RANK
        [ "$RANK $RESTART_ATTEMPT" != "2 0" ]
    """
    done = launcher(s3)(run, num_nodes=2, job_config={"completions": 3, "max_restarts": 1}).wait()
    assert s3.texts(done.output_uri) == {
        f"from-{item}": f"attempt {attempt}\n" for item, attempt in enumerate((0, 0, 1))
    }


def test_discarded_outputs_are_not_uploaded(launcher, s3):
    done = launcher(s3)("echo a > $KONDUKTOR_OUTPUT_DIR/a", job_config={"discard_outputs": True}).wait()
    assert s3.texts(done.output_uri) == {}


@pytest.mark.slow
def test_a_restart_leaves_nothing_of_the_attempt_before(launcher, s3):
    run = """
        [ $RANK = 0 ] || exit 0
        [ $RESTART_ATTEMPT = 1 ] || { echo old | rclone -q rcat $KONDUKTOR_OUTPUT_URI/stale; exit 1; }
        echo new > $KONDUKTOR_OUTPUT_DIR/model
    """
    done = launcher(s3)(run, job_config={"max_restarts": 1}).wait()
    assert (done.restarts, s3.texts(done.output_uri)) == (1, {"model": "new\n"})


def test_a_job_that_cannot_write_its_outputs_fails_before_it_runs(launcher, s3, connection):
    reader = connection(**s3.buckets.aws_connection("reader"))
    failure = launcher(s3, storage_conn_id=reader)("echo ran", setup="echo set up").failure()
    assert "while checking that it can write its outputs" in failure.summary
    assert f"this pod cannot write to {s3.url}/outputs/" in failure.last_lines[-1]
    assert "AccessDenied" in str(failure)
    assert not {"ran", "set up"} & set(failure.last_lines)


@pytest.mark.slow
def test_a_failed_upload_fails_the_job(launcher, s3):
    run = f"echo model > $KONDUKTOR_OUTPUT_DIR/model; chmod 0 $KONDUKTOR_OUTPUT_DIR/model; echo ready; {HOLD}"
    job = launcher(s3)(run, image_id="sandbox.invalid/busybox-nonroot:1", envs={"RCLONE_RETRIES": 1})
    job.wait_for_line("ready", 0)
    job.release(0)
    failure = job.failure()
    assert "ended with exit code 1 while uploading its outputs" in failure.summary
    assert "model" in str(failure)


@pytest.mark.slow
def test_a_result_that_is_too_large_says_where_the_outputs_are(launcher, s3):
    job = launcher(s3)("printf '\"%060000d\"' 1 > $KONDUKTOR_OUTPUT_DIR/result.json")
    uri = f"{s3.url}/outputs/{job.name}"
    assert f"the limit is 49,152. Its outputs are in {uri}." in str(job.failure(ResultError))
    assert len(json.loads(s3.texts(uri)["result.json"])) == 60_000


@pytest.mark.slow
@pytest.mark.usefixtures("sandbox")
def test_rclone_uploads_to_a_store_whose_etags_are_not_checksums(tmp_path):
    """The fake store returns an ETag that is not the file's MD5, as a bucket encrypted with KMS does."""

    class Store(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            self.send_response(200)
            self.send_header("ETag", f'"{"0" * 32}"')
            self.send_header("Content-Length", "5" if self.command == "HEAD" else "0")
            self.end_headers()

        do_PUT = do_HEAD  # noqa: N815

    [main] = pod_of(render(task("a", config={"jobs": {"bucket": "s3://b"}}))[-1])["containers"]
    env = {each["name"]: each["value"] for each in main["env"] if each["name"].startswith("RCLONE_")}
    env["RCLONE_CONFIG_S3_USE_UNSIGNED_PAYLOAD"] = "true"  # This is what rclone does over HTTPS.
    (tmp_path / "model").write_text("model")
    rclone = conda.programs("rclone", "rclone==1.73.3") / "bin/rclone"
    with serving(Store) as url:
        env |= {"RCLONE_CONFIG_S3_ENDPOINT": url, "RCLONE_CONFIG_S3_ENV_AUTH": "false", "HOME": str(tmp_path)}
        command = [rclone, "copyto", "--no-check-dest", "--retries=1", tmp_path / "model", "s3://b/model"]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
