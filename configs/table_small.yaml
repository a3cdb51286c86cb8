# d2flops table configs/table_small.yaml -o table.tex   (or figure.pdf, or page.html)
# It needs no download. The scores and the quoted rows are made up, to show where your own go.
caption: Small detectors, with made-up scores
data: d2flops_synthetic
num_inputs: 10
columns: [Score, parameters, macs, head, memory]
headings: {label: Method, parameters: Params (M), macs: GMACs}
rows:
  - {label: Earlier-S, series: Earlier, values: {Score: 1.4, parameters: 2.1 M, macs: 0.80 G}}
  - {label: Earlier-M, series: Earlier, values: {Score: 2.2, parameters: 3.0 M, macs: 0.95 G}}
  - {label: RetinaNet, model: retinanet_small.yaml, values: {Score: 1.0}}
  - {label: Mask R-CNN, series: Ours, model: mask_rcnn_small.yaml, values: {Score: 2.0}}
  - label: Mask R-CNN, 2× proposals
    series: Ours
    model: mask_rcnn_small.yaml
    set: {MODEL.RPN.POST_NMS_TOPK_TEST: 200}
    values: {Score: 2.5}
