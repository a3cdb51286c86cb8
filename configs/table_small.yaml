# d2flops table configs/table_small.yaml -o table.tex
# It needs no download. The scores are made up, to show where your own go.
caption: Small detectors, with made-up scores
data: d2flops_synthetic
num_inputs: 10
columns: [Score, parameters, macs, head, memory]
rows:
  - {label: RetinaNet, model: retinanet_small.yaml, values: {Score: 1.0}}
  - {label: Mask R-CNN, model: mask_rcnn_small.yaml, values: {Score: 2.0}}
  - label: Mask R-CNN, 2× proposals
    model: mask_rcnn_small.yaml
    set: {MODEL.RPN.POST_NMS_TOPK_TEST: 200}
    values: {Score: 2.5}
