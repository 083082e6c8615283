"""Serve a language model with vLLM.

The Kubernetes API server accepts this DAG's objects, but the DAG has not been run on a GPU.
It needs the Airflow variable hf_token, with a token for Hugging Face.
"""

from airflow.sdk import DAG

from airflow_provider_konduktor import KonduktorServeOperator

with DAG("gpu_serve_vllm", params={"model": "Qwen/Qwen2.5-7B-Instruct"}):
    KonduktorServeOperator(
        task_id="serve",
        spec="tasks/serve_vllm.yaml",
        envs={"MODEL": "{{ params.model }}"},
        secret_envs={"HF_TOKEN": "variable:hf_token"},
        metadata={"model": "{{ params.model }}"},
    )
