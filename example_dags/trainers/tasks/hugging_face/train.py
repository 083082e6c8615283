"""Fine-tune a pretrained encoder to tell praise from complaints, and resume from the last checkpoint."""

import itertools
import json
import os
from pathlib import Path

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

FOLDER = os.environ["KONDUKTOR_CHECKPOINT_DIR"]
THINGS = ["The film", "This meal", "Our room", "The service", "Her talk", "That book", "The trip", "His song"]
TRAIN = [["awful", "boring", "terrible", "poor"], ["great", "lovely", "excellent", "wonderful"]]
# Only what the model learnt in pretraining connects these words with those above.
HELD_OUT = [["dreadful", "horrible", "disappointing"], ["superb", "fantastic", "delightful"]]

# With several CPU processes, the Trainer loads its optimizer to the device "cpu:0", which PyTorch refuses.
torch.serialization.register_package(
    0, lambda _: None, lambda data, device: data if device == "cpu:0" else None
)
transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(os.environ["MODEL"])
model = transformers.AutoModelForSequenceClassification.from_pretrained(os.environ["MODEL"], num_labels=2)
# Only the last two layers are trained, which is quick enough without a GPU.
for frozen in (model.base_model.embeddings, model.base_model.encoder.layer[:-2]):
    frozen.requires_grad_(False)


def sentences(words: list[list[str]]) -> list[dict]:
    return [
        {**tokenizer(f"{thing} was {word}."), "label": label}
        for label in (0, 1)
        for thing, word in itertools.product(THINGS, words[label])
    ]


def accuracy(prediction: transformers.EvalPrediction) -> dict[str, float]:
    return {"accuracy": float((prediction.predictions.argmax(1) == prediction.label_ids).mean())}


class ShowStart(transformers.TrainerCallback):
    def on_train_begin(
        self, _args: object, state: transformers.TrainerState, *_: object, **__: object
    ) -> None:
        print(f"Starting at step {state.global_step}.")


arguments = transformers.TrainingArguments(
    output_dir=FOLDER,
    report_to="tensorboard",
    max_steps=60,
    save_steps=10,
    save_total_limit=2,
    per_device_train_batch_size=4,
    learning_rate=2e-4,
    use_cpu=not torch.cuda.is_available(),
)
trainer = transformers.Trainer(
    model,
    arguments,
    train_dataset=sentences(TRAIN),
    processing_class=tokenizer,
    compute_metrics=accuracy,
    callbacks=[ShowStart],
)
print(f"Before training, the accuracy is {trainer.evaluate(sentences(HELD_OUT))['eval_accuracy']:.2f}.")
trainer.train(resume_from_checkpoint=get_last_checkpoint(FOLDER))
trainer.save_model(f"{FOLDER}/model")
after = trainer.evaluate(sentences(HELD_OUT))["eval_accuracy"]
if trainer.is_world_process_zero():
    result = {"step": trainer.state.global_step, "accuracy": after}
    Path(os.environ["KONDUKTOR_OUTPUT_DIR"], "result.json").write_text(json.dumps(result))
