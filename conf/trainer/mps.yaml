defaults: [auto, _self_]

accelerator: mps
