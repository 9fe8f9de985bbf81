# The paper's COCO recipe ("1x", with the improvements of its Table 3).
model:
  backbone: resnet50.tv_in1k
  distance_activation: relu
image: {short_side: 800, long_side: 1333}
targets: {rescue_small: false, ignore_crowds: false}
optim: {kind: sgd, lr: 0.01, lr_batch_size: 16, weight_decay: 0.0001, warmup_steps: 500}
train: {steps: 90000, batch_size: 16}
