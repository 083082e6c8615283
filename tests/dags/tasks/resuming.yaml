resources:
  image_id: busybox:1.37
  job_config:
    checkpoint_seconds: 1
    resume: {{ dag_run.conf.resume }}
run: |
  echo "$SKYPILOT_TASK_ID $KONDUKTOR_CHECKPOINT_URI has [$(cat $KONDUKTOR_CHECKPOINT_DIR/* 2>/dev/null)]"
  [ $TRY -lt {{ dag_run.conf.succeed_at }} ] || exit 0
  echo $TRY > $KONDUKTOR_CHECKPOINT_DIR/try
  until grep -q "^#changes|1" /konduktor/state/checkpoint/head; do sleep 0.3; done
  exit 1
