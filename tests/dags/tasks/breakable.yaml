run: {{ dag_run.conf.run | shell_code }}
num_nodes: {{ dag_run.conf.get("nodes", 1) }}
resources:
  image_id: busybox:1.37
{% if dag_run.conf.get("queue") %}
  cpus: 10m+
  labels:
    kueue.x-k8s.io/queue-name: {{ dag_run.conf.queue }}
{% endif %}
{% if dag_run.conf.get("stall") and (ti.try_number == 1 or not dag_run.conf.get("only_at_first")) %}
  job_config:
    stall_seconds: {{ dag_run.conf.stall }}
{% endif %}
