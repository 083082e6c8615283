name: web
resources:
  image_id: busybox:1.37
envs:
  VERSION: "{{ dag_run.conf.version }}"
serving:
  drain_seconds: 0
run: "{{ dag_run.conf.run | shell_code }}"
