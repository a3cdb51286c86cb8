# d2flops table configs/table_detr_paper.yaml --data path/to/instances_val2017.json
#
# Table 1 of "End-to-End Object Detection with Transformers" gives these two 180 and 246 GFLOPS.
# The data is in annotations_trainval2017.zip, from cocodataset.org. Only its image sizes are used.
data: instances_val2017.json
num_inputs: 100
mode: capacity
columns: [macs, parameters]
rows:
  - {label: Faster R-CNN R50-FPN, model: COCO-Detection/faster_rcnn_R_50_FPN_3x}
  - {label: Faster R-CNN R101-FPN, model: COCO-Detection/faster_rcnn_R_101_FPN_3x}
