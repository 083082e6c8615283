name: steps
---
name: first
resources: {image_id: "busybox:1.37", cloud: aws}
run: |
  echo '{"word": "from the first"}' > $KONDUKTOR_OUTPUT_DIR/result.json
---
name: second
resources: {image_id: "busybox:1.37"}
envs:
  WORD: {{ ti.xcom_pull(task_ids="steps.first", key="result.word") }}
  OTHER: {{ ti.xcom_pull(task_ids="aside") | default("", true) }}
run: echo "$WORD, $ALL, $OWN"
