"""Names what a picture shows, with a pretrained ResNet-50.

python examples/classify_picture.py cat.jpg
"""

import sys

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

import fuseplan.torch

# The statistics of the pictures that the model was trained on.
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

device = "cuda" if torch.cuda.is_available() else "cpu"
picture = ImageOps.fit(Image.open(sys.argv[1]).convert("RGB"), (224, 224))
scaled = (np.asarray(picture, np.float32) / 255 - MEAN) / DEVIATION
pixels = torch.from_numpy(scaled).permute(2, 0, 1)[None].to(device)

model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").to(device)
fast = torch.compile(model, backend="fuseplan", options={"freeze": True})
with torch.no_grad():
    logits = fast(pixels).logits

print(fuseplan.torch.report())
for chance, label in zip(*logits[0].softmax(0).topk(3), strict=True):
    print(f"{chance:6.1%}  {model.config.id2label[int(label)]}")
