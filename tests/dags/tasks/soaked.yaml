# Each run records in the bucket what it restored, saves three checkpoints, and ends as the run's conf says.
num_nodes: {{ dag_run.conf.nodes }}
envs:
  ENDING: {{ dag_run.conf.ending }}
  AUDIT: {{ dag_run.conf.audit }}
resources:
  image_id: busybox:1.37
{% if dag_run.conf.route %}
  # The first entry never gets a node, and the provider cannot know that, because of the autoscaler.
  ordered:
    - {cpus: 4000+, connection: "{{ dag_run.conf.route[0] }}"}
    - {connection: "{{ dag_run.conf.route[1] }}"}
{% endif %}
  job_config:
    fallback_seconds: 10
    checkpoint_seconds: 4
{% if dag_run.conf.ending == "hangs" %}
    stall_seconds: 20
{% endif %}
config:
  kubernetes: {autoscaler: generic}
run: |
  cd $KONDUKTOR_CHECKPOINT_DIR
  run=$(printf '%03d-%03d' $_KONDUKTOR_SEQUENCE $((RESTART_ATTEMPT + _KONDUKTOR_REPLACEMENTS)))
  until { cat state copy 2>/dev/null || true; } | rclone -q rcat $AUDIT/$run-$RANK-$_KONDUKTOR_POD 2>/dev/null; do sleep 1; done
  for n in $(seq 150); do
    echo line $n
    if [ $RANK = 0 ] && [ $((n % 50)) = 1 ]; then echo "$SKYPILOT_TASK_ID $run $n" | tee state > copy; fi
    sleep 0.1
  done
  case $ENDING$RANK in
    completes0) echo "{\"job\": \"$KONDUKTOR_JOB_NAME\", \"run\": \"$run\"}" > $KONDUKTOR_OUTPUT_DIR/result.json ;;
    completes*) ;;
    fails0) exit 7 ;;
    *) sleep 999 ;;
  esac
  echo $run > $KONDUKTOR_OUTPUT_DIR/rank$RANK-$run
