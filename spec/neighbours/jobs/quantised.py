"""quantised.py 4|8 OPTIMIZER: LoRA on a model that bitsandbytes has quantised to so many bits, and then generation."""

import sys

import torch
from datasets import Dataset
from figures import MODEL, peaks, report
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments

bits, optimizer = sys.argv[1:]
four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": torch.bfloat16}
settings = BitsAndBytesConfig(load_in_4bit=True, **four_bits) if bits == "4" else BitsAndBytesConfig(load_in_8bit=True)
model = AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=settings, device_map="auto")
footprint = model.get_memory_footprint()
model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig(r=256, task_type="CAUSAL_LM"))
tokens = [list(range(512))] * 16
arguments = TrainingArguments("out", per_device_train_batch_size=4, num_train_epochs=1, optim=optimizer, bf16=True)
Trainer(model, arguments, train_dataset=Dataset.from_dict({"input_ids": tokens, "labels": tokens})).train()
assert model.eval().generate(torch.tensor([[5, 6, 7]], device="cuda"), max_new_tokens=8).shape == (1, 11)
report(**peaks(), footprint=footprint)
