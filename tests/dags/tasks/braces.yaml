resources: {image_id: "busybox:1.37"}
run: echo '{{.Id}}' "$ALL" train.sh
