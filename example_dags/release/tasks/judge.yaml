workdir: chat

resources:
  image_id: python:3.12-slim

envs:
  ENDPOINT:
  WORD: "{{ params.word }}"

run: python judge.py
