# Each card's data sheet is written by hand. benchmarks/gpu_time.py writes every calibration.
# cards.py describes the fields, and timeline.py and kinds.py the constants.
cards:
  v100:
    name: V100 SXM2 16 GB
    memory_gib: 16
    gb_per_second: 900.0
    fp32_tflops: 15.7
    half_tflops: 125.0
    tf32_tflops: null
    data_sheet: NVIDIA's figures for the V100 SXM2
    calibration:
      constants: {attention: 0.379, convolution: 0.997, convolution_traffic: 0.318, grouped: 0.435,
        product: 0.872, reduction_traffic: 0.555, scattered_traffic: 0.699, traffic: 0.995, depth: 129.0,
        width: 33.8, kernel_us: 7.2, launch_us: 34.3, view_us: 10.1}
      range: [0.67, 1.4]
      sources: [transformers' guide to torch.compile, Deformable DETR's README, 'detectron2''s
          zoo, training', detectron2's zoo, mmdetection's metafiles]
      conditions:
      - {is_half: false, training: false, least_batch_size: 1}
      - {is_half: false, training: true, least_batch_size: 2}
  t4:
    name: T4
    memory_gib: 15
    gb_per_second: 320.0
    fp32_tflops: 8.1
    half_tflops: 65.0
    tf32_tflops: null
    data_sheet: NVIDIA's figures for the T4, less the GiB that error correction takes
    calibration:
      constants: {attention: 0.518, convolution: 0.996, convolution_traffic: 0.429, grouped: 0.678,
        product: 0.469, reduction_traffic: 0.963, scattered_traffic: 0.327, traffic: 0.769, depth: 238.0,
        width: 25.7, kernel_us: 9.9, launch_us: 30.0, view_us: 15.2}
      range: [0.83, 1.44]
      sources: [transformers' guide to torch.compile]
      conditions:
      - {is_half: false, training: false, least_batch_size: 1}
  a100:
    name: A100 SXM 40 GB
    memory_gib: 40
    gb_per_second: 1555.0
    fp32_tflops: 19.5
    half_tflops: 312.0
    tf32_tflops: 156.0
    data_sheet: NVIDIA's figures for the A100 SXM4 40 GB
    calibration:
      constants: {attention: 0.336, convolution: 0.894, convolution_traffic: 0.448, grouped: 0.678,
        product: 0.967, reduction_traffic: 0.986, scattered_traffic: 0.341, traffic: 0.69, depth: 182.0,
        width: 25.9, kernel_us: 9.77, launch_us: 33.2, view_us: 11.6}
      range: [0.83, 1.44]
      sources: [transformers' guide to torch.compile]
      conditions:
      - {is_half: false, training: false, least_batch_size: 1}
  h100: {name: H100 SXM 80 GB, memory_gib: 80, gb_per_second: 3350.0, fp32_tflops: 67.0, half_tflops: 989.0,
    tf32_tflops: 495.0, data_sheet: 'NVIDIA''s figures for the H100 SXM, halved where they assume
      sparsity', calibration: null}
  rtx3090:
    name: RTX 3090
    memory_gib: 24
    gb_per_second: 936.0
    fp32_tflops: 35.6
    half_tflops: 71.0
    tf32_tflops: 35.6
    data_sheet: NVIDIA's figures for the Founders Edition, at its boost clock
    calibration:
      constants: {attention: 0.787, convolution: 0.946, convolution_traffic: 0.24, grouped: 0.998,
        product: 1.0, reduction_traffic: 1.0, scattered_traffic: 0.889, traffic: 0.82, depth: 102.0,
        width: 17.0, kernel_us: 10.0, launch_us: 31.0, view_us: 14.6}
      range: [0.8, 1.19]
      sources: [timm's results]
      conditions:
      - {is_half: true, training: false, least_batch_size: 512}
  rtx4090:
    name: RTX 4090
    memory_gib: 24
    gb_per_second: 1008.0
    fp32_tflops: 82.6
    half_tflops: 165.2
    tf32_tflops: 82.6
    data_sheet: NVIDIA's figures for the Founders Edition, at its boost clock
    calibration:
      constants: {attention: 0.79, convolution: 0.787, convolution_traffic: 0.397, grouped: 0.682,
        product: 1.0, reduction_traffic: 1.0, scattered_traffic: 0.741, traffic: 0.949, depth: 82.2,
        width: 33.8, kernel_us: 5.23, launch_us: 32.1, view_us: 16.4}
      range: [0.8, 1.19]
      sources: [timm's results]
      conditions:
      - {is_half: true, training: false, least_batch_size: 768}
  rtx5090:
    name: RTX 5090
    memory_gib: 32
    gb_per_second: 1792.0
    fp32_tflops: 104.8
    half_tflops: 209.5
    tf32_tflops: 104.8
    data_sheet: NVIDIA's figures for the Founders Edition, at its boost clock
    calibration:
      constants: {attention: 0.619, convolution: 0.825, convolution_traffic: 0.379, grouped: 0.688,
        product: 1.0, reduction_traffic: 0.983, scattered_traffic: 0.568, traffic: 0.834, depth: 152.0,
        width: 24.5, kernel_us: 4.59, launch_us: 20.6, view_us: 12.9}
      range: [0.8, 1.19]
      sources: [timm's results]
      conditions:
      - {is_half: true, training: false, least_batch_size: 768}
any_card:
  constants: {attention: 0.408, convolution: 0.994, convolution_traffic: 0.44, grouped: 0.678,
    product: 0.94, reduction_traffic: 1.0, scattered_traffic: 0.754, traffic: 0.864, depth: 169.0,
    width: 25.7, kernel_us: 9.99, launch_us: 30.1, view_us: 14.9}
  range: [0.63, 2.16]
  sources: []
  conditions: []
