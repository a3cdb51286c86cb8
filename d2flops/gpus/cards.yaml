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
      constants: {attention: 0.38, convolution: 0.998, convolution_traffic: 0.406, grouped: 0.44,
        product: 0.87, reduction_traffic: 0.543, scattered_traffic: 0.727, traffic: 0.995, depth: 131.0,
        width: 36.1, kernel_us: 6.39, launch_us: 34.3, view_us: 10.2}
      range: [0.68, 1.4]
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
      constants: {attention: 0.515, convolution: 0.997, convolution_traffic: 0.483, grouped: 0.703,
        product: 0.475, reduction_traffic: 0.976, scattered_traffic: 0.346, traffic: 0.809, depth: 255.0,
        width: 30.1, kernel_us: 9.99, launch_us: 30.3, view_us: 14.3}
      range: [0.83, 1.45]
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
      constants: {attention: 0.346, convolution: 0.853, convolution_traffic: 0.498, grouped: 0.703,
        product: 0.973, reduction_traffic: 0.984, scattered_traffic: 0.365, traffic: 0.684, depth: 194.0,
        width: 30.8, kernel_us: 8.78, launch_us: 33.2, view_us: 11.6}
      range: [0.83, 1.45]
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
      constants: {attention: 0.78, convolution: 0.951, convolution_traffic: 0.24, grouped: 0.996,
        product: 1.0, reduction_traffic: 1.0, scattered_traffic: 0.934, traffic: 0.818, depth: 102.0,
        width: 19.1, kernel_us: 10.0, launch_us: 31.6, view_us: 14.5}
      range: [0.79, 1.2]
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
      constants: {attention: 0.808, convolution: 0.82, convolution_traffic: 0.534, grouped: 0.665,
        product: 1.0, reduction_traffic: 1.0, scattered_traffic: 0.787, traffic: 0.929, depth: 86.1,
        width: 45.8, kernel_us: 3.45, launch_us: 32.6, view_us: 16.3}
      range: [0.79, 1.2]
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
      constants: {attention: 0.61, convolution: 0.837, convolution_traffic: 0.416, grouped: 0.697,
        product: 1.0, reduction_traffic: 0.987, scattered_traffic: 0.593, traffic: 0.823, depth: 157.0,
        width: 28.2, kernel_us: 3.06, launch_us: 20.9, view_us: 14.5}
      range: [0.79, 1.2]
      sources: [timm's results]
      conditions:
      - {is_half: true, training: false, least_batch_size: 768}
any_card:
  constants: {attention: 0.408, convolution: 0.995, convolution_traffic: 0.494, grouped: 0.703,
    product: 0.931, reduction_traffic: 1.0, scattered_traffic: 0.816, traffic: 0.852, depth: 174.0,
    width: 30.4, kernel_us: 7.5, launch_us: 30.7, view_us: 14.8}
  range: [0.61, 2.19]
  sources: []
  conditions: []
