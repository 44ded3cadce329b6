"""What each TensorFlow release added. `python -m tests.support.op_history` writes this file."""

NEWEST = "2.22"

# An op, `op.attribute`, `op.attribute=value`, or a type.
ADDED = {
    "2.16": """
        BatchMatMul.grad_x BatchMatMul.grad_y BatchMatMulV2.grad_x BatchMatMulV2.grad_y
        BatchMatMulV3.grad_x BatchMatMulV3.grad_y ComputeDedupDataSize ConvertToCooTensor
        DatasetFingerprint GetMinibatchSplitsWithPhysicalReplica
        GetMinibatchesInCsrWithPhysicalReplica GlobalIterId
        ImageProjectiveTransformV2.dtype=DT_BFLOAT16 ImageProjectiveTransformV3.dtype=DT_BFLOAT16
        ListSnapshotChunksDataset MatMul.grad_a MatMul.grad_b StoreMinibatchStatisticsInFdo
        TPUAnnotateTensorsWithDynamicShape TPUCopyWithDynamicShape XlaRngBitGenerator.dtype=DT_INT8
        XlaRngBitGenerator.dtype=DT_UINT8 XlaSparseCoreAdagrad XlaSparseCoreAdagradMomentum
        XlaSparseCoreAdam XlaSparseCoreFtrl XlaSparseCoreSgd XlaSparseDenseMatmul
        XlaSparseDenseMatmulGradWithAdagradAndCsrInput
        XlaSparseDenseMatmulGradWithAdagradMomentumAndCsrInput
        XlaSparseDenseMatmulGradWithAdamAndCsrInput XlaSparseDenseMatmulGradWithFtrlAndCsrInput
        XlaSparseDenseMatmulGradWithSgdAndCsrInput XlaSparseDenseMatmulWithCsrInput
    """,
    "2.17": """
        BatchFunction.mixed_priority_policy CalibrationStatisticsSaver ComputeDedupDataSizeV2
        ComputeDedupDataTupleMaskV2 ConvertToListOfSparseCoreCooTensors
        ConvertToSparseCoreCsrWrappedCooTensor CustomAggregator.num_bins FinalizeTPUEmbeddingV2
        GatherNd.bad_indices_policy GetStatsFromListOfSparseCoreCooTensors GetTpuTaskId
        GlobalShuffleDataset IndexFlatMapDataset IteratorGetModelProto
        SortListOfSparseCoreCooTensors StringToNumber.out_type=DT_UINT32
        StringToNumber.out_type=DT_UINT64 UpdateTaskIdAndGlobalCoreArray WeightedFlatMapDataset
        XlaRecvTPUEmbeddingActivationsV2 XlaRecvTPUEmbeddingDeduplicationDataV2
        XlaSendTPUEmbeddingGradientsV2 XlaSparseDenseMatmulGradWithAdagradAndStaticBufferSize
        XlaSparseDenseMatmulGradWithAdagradMomentumAndStaticBufferSize
        XlaSparseDenseMatmulGradWithAdamAndStaticBufferSize
        XlaSparseDenseMatmulGradWithFtrlAndStaticBufferSize
        XlaSparseDenseMatmulGradWithSgdAndStaticBufferSize XlaSparseDenseMatmulWithStaticBufferSize
    """,
    "2.18": """
        BatchFunction.batch_padding_policy CheckPinned ExperimentalMapDataset.force_synchronous
        MapDataset.force_synchronous ParallelMapDatasetV2.use_unbounded_threadpool
        ResourceScatterNdAdd.bad_indices_policy ResourceScatterNdMax.bad_indices_policy
        ResourceScatterNdMin.bad_indices_policy ResourceScatterNdSub.bad_indices_policy
        ResourceScatterNdUpdate.bad_indices_policy ScatterNd.bad_indices_policy
        ScatterNdAdd.bad_indices_policy ScatterNdMax.bad_indices_policy
        ScatterNdMin.bad_indices_policy ScatterNdNonAliasingAdd.bad_indices_policy
        ScatterNdSub.bad_indices_policy ScatterNdUpdate.bad_indices_policy
        TensorScatterAdd.bad_indices_policy TensorScatterMax.bad_indices_policy
        TensorScatterMin.bad_indices_policy TensorScatterSub.bad_indices_policy
        TensorScatterUpdate.bad_indices_policy XlaSparseDenseMatmulGradWithCsrInput
    """,
    "2.19": """
        BatchFunction.mixed_priority_policy=priority_merge DT_FLOAT8_E4M3B11FNUZ DT_FLOAT8_E4M3FNUZ
        DT_FLOAT8_E5M2FNUZ
    """,
    "2.20": """
        DT_INT2 DT_UINT2 DecodeWebP Range.Tidx=DT_UINT64 TPUDummyInput
        TPUReplicateMetadata.use_shardy_partitioner UniformDequantize.Tin=DT_QUINT8
        UniformQuantize.Tout=DT_QUINT8 XlaCallModule.use_shardy_partitioner
        XlaSparseActivationsUnstack XlaSparseDenseMatmulCustomCombinerOnTcGradWithAdagradAndCsrInput
        XlaSparseDenseMatmulCustomCombinerOnTcGradWithAdagradMomentumAndCsrInput
        XlaSparseDenseMatmulCustomCombinerOnTcGradWithAdamAndCsrInput
        XlaSparseDenseMatmulCustomCombinerOnTcGradWithCsrInput
        XlaSparseDenseMatmulCustomCombinerOnTcGradWithFtrlAndCsrInput
        XlaSparseDenseMatmulCustomCombinerOnTcGradWithSgdAndCsrInput
        XlaSparseDenseMatmulCustomCombinerOnTcWithCsrInput
        XlaSparseDenseMatmulGradWithAdagradAndCsrInput.num_sparsecores_per_device
        XlaSparseDenseMatmulGradWithAdagradAndStaticBufferSize.num_sparsecores_per_device
        XlaSparseDenseMatmulGradWithAdagradMomentumAndCsrInput.num_sparsecores_per_device
        XlaSparseDenseMatmulGradWithAdagradMomentumAndStaticBufferSize.num_sparsecores_per_device
        XlaSparseDenseMatmulGradWithAdamAndCsrInput.num_sparsecores_per_device
        XlaSparseDenseMatmulGradWithAdamAndStaticBufferSize.num_sparsecores_per_device
        XlaSparseDenseMatmulGradWithCsrInput.T
        XlaSparseDenseMatmulGradWithCsrInput.num_sparsecores_per_device
        XlaSparseDenseMatmulGradWithFtrlAndCsrInput.num_sparsecores_per_device
        XlaSparseDenseMatmulGradWithFtrlAndStaticBufferSize.num_sparsecores_per_device
        XlaSparseDenseMatmulGradWithSgdAndCsrInput.num_sparsecores_per_device
        XlaSparseDenseMatmulGradWithSgdAndStaticBufferSize.num_sparsecores_per_device
        XlaSparseDenseMatmulWithCsrInput.T
        XlaSparseDenseMatmulWithCsrInput.num_sparsecores_per_device
        XlaSparseDenseMatmulWithStaticBufferSize.num_sparsecores_per_device XlaSparseGradientsStack
    """,
    "2.21": """
        DT_FLOAT4_E2M1FN DecodeJxl TensorListGetItem.Tshape
    """,
    "2.22": """
        BatchFunction.enable_batching_task_lazy_cancellation
        BatchFunction.enable_priority_aware_batch_scheduler
        BatchFunction.enable_priority_aware_batch_scheduler_resplit
        BatchFunction.num_warmup_batch_threads BatchFunction.per_criticality_batch_timeout_micros
        XlaSparseDenseMatmulPositionalWeightedGradWithAdagradAndCsrInput
        XlaSparseDenseMatmulPositionalWeightedWithCsrInput
    """,
}

# The fingerprint of each op's name in the newest release.
KNOWN_OPS = """
+1qj+2uf+6jj+9pz+BWc+BsP+C+g+D27+HKS+I0m+LaT+MAm+NJb+O+O+Oag+Px4+Qgi+TBL+UNv+ax7+bbT+cDc+cJl+cVj+isz
+s7D+tNT+uHG+zP+/+///6G3/EU9/Gsw/QPI/V3c/YWw/ZRt/ZrU/b3g/c21/cjB/dYd/eQC/i9g/jb5/nZ2/qG8/uAL/vXQ/vtw
0+lG00Oz00ch09nk0Db00JEq0MUu0Onc0Ppu0SFa0UuZ0X2E0Zd20bYy0fa20ktd0mjJ0oLr0oMW0r1s0tAB0tPB0vtk0xIQ1+0I
1+jw114x11kE12wf19WG1BHw1Jyc1Qyk1RpH1S7Q1TlF1TsX1TyD1V/G1bsb1cQX1dRc1dtU1hUQ1lNQ1oyF1p0o1rlJ1uFz1vwn
1xGp1zPd2F592L6L2Lm92O4v2RPP2W3u2as22bym2kAk2lTn2oqb2pOq2q8v2qo62rKS2u9r2vki2znX301o30xI31yf331j35/z
37Sr3AdG3As33BAR3BsN3D903HPW3HzN3IZZ3KIR3Mg53NeU3O0g3SuD3Wzy3YMy3bAk3ck53csz3hJ+3kdS3kgj3kl03oOI3qeT
3tX53w/n4+lF40UU418s436N43wX44RE45q+486O4Avf4CXo4Cv+4MUg4OSS4TYt4XkU4cwK4eoA4h+T4kAO4ktP4o684rc74wyi
5/GN5/S551C451P059Yo5B5o5EE45KFg5Kao5MtD5PRu5Rjv5S5x5T/O5V/j5VFk5VXR5X6Z5ieW5mej5mug5oam5orD5qvO5zul
607260G/62Jj62tb633v64ki66OU68Uc69BL6IAb6Roc6U9I6WO26hp+6kr36qoW6tiW71KZ72iB73Em745e767M77zN7CMg7EKC
7ErC7F3Q7Gdk7Jsg7L9W7Nh47Rdj7S2j7SwI7Wxd7aWw7akL7b7k7c7v7cRr7gK37gmE7jp17k0+7mIm7rfw7rhb7sF17tqe7zrS
8+Ol80+080Ru822+82fL83EO83Lk89+38DDR8Hp38Js78JwJ8Kwl8N018OVH8TCi8Trg8UOg8VIz8Vb98Wak8b8k8bBa8d/88gfG
8mqw8nKL8rQh8uV48v2r8vBY8wJ89+Pb9//Z9/Ir93/I93e293sl973I9CuP9E2v9Fly9LJP9NPa9NWa9Naa9QDm9QlH9QnE9R16
9TK59ZCQ9bWo9cpO9e6p9ekv9k4Q9kTU9keJ9m3a9mye9o/p9o2u9pVK9pvD9rFm9s2o9uk29vRo9xho9z6V9zNQA+zCA/B8A99G
AB+LAEV3AGAmAHjCALr9AMgaAQyLAUCwAYoGAesgAfVUAhTaAjLNAjkbAlCvAmTaApsVAqRKArbtAvx2AxfiAxngAyzxAz+GAzlV
B/8jB5pPB8TFB8iSBAnMBBAmBFzdBGolBK6ZBKHWBKewBKqIBLnMBaWFBdGGBhQYBhykBn5MBnE+Bpk7BtVzByG8BzY/C+rKC0c+
C42fC7pVC96QCA/ACAPqCCNcCCrPCDaMCEanCH0nCL10CVB6CVwYCZ6tCa4BCafWCavQCc5RCdAlCdRrCevCCf5PCfHSCjezClxV
ClxkCmXvCo0RCo9vCpE9CvutCwdWCzZcD+RTD/bsDEPnDHWDDJYYDJn1DKV4DMZ2DOwODQJiDTqPDWCfDXeyDb9wDegKDmxbDnpQ
Dq9bDs5QDxuTDzb1Dzq0E+T4E3RvE4ufE6rYE92mEC+VECH5EHHnEIvGEJDDELqXEMOfEROzEVosEX82EdIPEfESEfZEEm4YEp3F
EprUEtCaEuCJF1fTF2C8F3B7F3otF5lmF7okF8eAFAArFDy1FFswFITRFJKLFJd8FQBAFQn1FR72FSpdFTcmFfhuFhqzFiB9FjaK
Fry0FvPcFxHQFycNG+OuG/wNG34OG3EDG8wPGBMjGGv2GI1qGJ32GJEiGOtUGSvCGWgDGbTNGesQGh3VGnSqGo/6GvhRGxt+H+fe
H4jGH57cH8DnHE3THFqyHGDVHKGzHMAEHOP7HOTkHPiLHSAsHZRkHZeLHaQ5HaqjHjq/HqpAHs23HsjEHsxnHuktI0WSI0ejI23W
I2ZrI6G5I7G+I7P0IBXXICMXIEukIGphILKsILXmIMHKINZxINnTIRNdITDdIYCwIcHrIcPpId9eIdJiIe8hIeSeIft5IlkCIsc3
J+URJJnxJTeLJVhWJZZNJb1uJd5SJdb+JdqYJe9WJedoJiOSJlPdJvdFJxjgK++VK1BVK1WjK4GtK4r+KAYXKB+rKEn5KGJJKN2m
KNTBKQBkKULuKWBaKYLKKYy3KZDXKaKoKcGXKddlKk86KlaSKngCKqkqL+g9L+quL/5vL/o+L3V/L430L4cHL6EjL6aEL8ajLA9/
LC5mLIllLKi3LSgOLTOFLWKALZixLaReLbrlLdemLmCYLmDALmWpLnZFLqm7LsvJLuzvLzBdLzz2M+RjM3cSM4JpM6DQMDmLMDvU
MGGGMJ0jMNEfMNQeMObzMQRTMVIlMVuRMY2PMdZEMeDzMeeVMgtdMh3bMjSjMkM9Mn/eMo+wMolsMq+qMqiLMso/MvrSN/4UN/CZ
N0wlN1tSN3X2N3X6N5TtN7jgNB0xNHtANQRvNSPHNTdVNVfTNbnQNcXCNhMUNieFNs6+NwukNx9PO6vPO8ZkOANNOB3BOBysOD+j
OFsbOGlXOKjAOTq9OUGNOZIaOc/VOc7MOdN5OeFQOgfPOhstOlc2OnJ1OqnmP+K7P/KDP7GmP7h7P99oP9lxPATXPBd+PEDzPLKf
POgpPPb8PPeaPWgHPXZ4PXxePcXwPgg4PifePja9Pm9BPsLmPutUPx1cPyDCPyW/PzgnQ+vJQ/1xQ/yCQ0VsQ5wQQ8oNQAvPQBl4
QCfPQFXRQHEJQLZZQQd0QW+aQXJWQb9cQdJXQfCjQg6lQiXfQkYVQmiZQn1zQpH7Qq8xQrI5QtudQvVwQzDvR+26R+m+R6S7R7Cw
R7RRR9gGRAQJRAkARBUxRD4SRELERF3HRF5pRFL8RGQQRHhJRNJdRPP4RPnkRWLGRXLgRYP3RYPSRfJxRiFkRkoHRmVVRo1fRpde
Rv2KRw/NRw4nRwn9RwyIS+B9S6eISAWJSB/VSB7tSG9eSHE6SLBzSMQUSNBNST8QSXHCSXYeSaneSi4gSk8DSla6Slr9Sp3uSpsH
SxCCSyIOSyoYT/SpT27vT5C2T6KQT8hpTADhTD3tTF+6TFz9THWeTIagTKGsTLy8TMuZTN+qTSe4TYRUTbx1TfbWTh4ITi1FTirT
TjDCTm6WToCGTomDTqiuTvJeU196U2K4U2VFU3zmU4F8U7DLU7wvU9bWUA3UUCUvUDwsUJtJUK8cUM6RUPs/URDnUSj4UTHmUXlV
UYI7UYJiUcmXUeQBUg/KUh7yUhuDUkZAUlTrUn2dUsqjUtUTUvyIUxUeUzdZV+rbV/jQV1DDV23zV2R/V5OGV8ZmV9SuVCVYVFRD
VKjoVMq5Va8cVaCnVaDDVanjVbgxVc4sVdn9Vi96ViQaVlHNVmcwVmvIVnzWVrVhVwfhW02NW1gFW5MFW6euW7ZtW8tSWAaNWCXW
WEjMWQfyWW7PWlx8Wms7WnwiWpTOWq6DWs+WWtCzWu+BWwqaX1Y1XAL9XC4LXG1rXKvEXQG2XRVZXTAGXTT2XUu9XV9qXYyYXZAW
Xaq4XbDsXc/2XedKXfaIXky8Xq4nXq56XqNGXsC7Xy/wXyNoY/90Y0PZY15LY7bwYAQiYBWeYDQFYHDfYIVkYJY6YKmkYL31YME2
YNNOYO3TYUhWYYNhYaBzYagiYbg1YesgYggkYgrLYtaiYvQzYw//Z3RaZ3ZrZ5J4Z5j4Z8HjZ8ZUZB1xZBD3ZEBEZG+GZG1mZGo/
ZJT6ZMHtZPLyZR3pZSHLZUEUZXbfZcPbZe40ZhpJZjKbZm1JZmu6Zsj7ZsmrZtduZwQwa/Kha1moa2yMa3dPa5v0aCenaGCHaGTo
aM2faUPTaYjrac7gaf+fagApagD2ahpJahz8akNraoFaaokwap+Yap9hatJ7awNpaxFVb/K+b4qEb6Nvb79xb8Kzb9M7bAcjbBFz
bC3ubEK3bG/tbHOPbOAcbPe/bRIwbRJDbS9QbVGfbhAHbjqkbkcCblvIbpAhbqPBbs3jbsN8buaNbyI8bySxc/IRc0Wkc1vucAvO
cF5RcFObcFvYcHjrcHptcONKcQ7DcRtjcZoycZp3ccGQceXxchKQchOHckO0clCsclVucnp9cs91cuSNcvzzd7L2dAnAdC2jdDTp
dELHdFoOdGbCdIFrdL6rdRUGdXg5dYgbdbxWdc1XdczXdeQ/djzDdmsCdprAdqODdsXJdwTbdytGe13Ze1Mpe2p7e4r6e5AKe6Iw
e9tXeE7oeJvHeMAQeMeReOYKeV9HeaWmeb3aec5IecSuedkzefiEegUPeihjejqUekuJeoYDepMyesfRetYveuU5euwRevW4exnN
ezqsf0Tzf3/Lf88mfA0afDmWfGfxfJvkfKRqfNtWfS9WfV8MfYJMfZvAfaxTfcpqfdAIfgTyfkYEfu4qfwEpfxEQfxd6fyM/fzZQ
fzmAg/Mgg4R0g51rgIpDgNwhgPPKgQ6+gX+ogYPigdhDgdregdxEghBqgkvxglrogmB7gmPvgofKgqAFgvsvgx8Vgzqkh+kph1CP
h3hWh714hEEyhJAHhKrohMQOhQDshS9ShVDWhXQ5hbeWhcSbhduEhe4oheQbhfT/hfvjhhIHhrhRhtc4hv+OhwVNi0Jwi7Tli8iz
iElQiFGqiKDLiLKxiNQliRd7iTv7iU4xieZNiiIhiqJwirluisFDisMOitvjizPliza2j44jjEtnjIeGjJ7WjU7uja3Ijca2jd8s
jfC8jgpsjhCcjirXjllJjmBujmsEjoTWjouNjry+js6Jk1VFk2wZk5vSk6aOk773k7fSk8jUkAIjkAaJkBIbkIf/kOeAkPvnkUA1
kVKwkcnQkfEmkfqVkie6kmQrkmiLkpi3kpq5krikkur5kvsMkx4hkyAWl+hVl0cJl1Bql1aRl2HIl474l5+al536lB1XlBmalJ93
lPo/lRa9lRn8lTYylW7Jlm1iln8tlrSUlsm0lxE2lxUrlziOm/7km/9Vm/mem68Em9l3mAYymEGTmF0zmFAxmJyzmKJTmOwZmRBr
mSTNmUKxmUd6mWJAmZ8jmdeTme3ymefzmjL0mjVMmjl3mlbFmpM9mqGUmscymxKhmyrNn2H3n4Ven4adn4vDn5nYn6Thn7PMn8JI
n8pcn9conAjSnJ/gnRyHnTbvnUJqnVoHnbXcnd6lnfUCnh0WnjlrnoCrnozSnq77nrF9ntChnvg4nxSunzFLo0tso2Dpo3XHo8Ps
o8ThoE6hoFoDoKcRoOq2oU4hoU7QoUT0oXCPoZCJoaWTobINoeH9oh19oiSzokm+ooCPopgOorsXoxRRoygWp/M3p0RLp24Tp2Zl
p2agp2jnp4zapAWspB9PpBMNpGskpPGFpRlspRotpSrOpUswpVmUpWVupYS+paOjpayGpfqaphtlplXSpoiOpt35pvLfpvwWpxJP
pyMUpzekpzzDq0ZLq4ILq4KBq5SUq5hWq8FoqFguqKCZqOxaqPafqT4LqTT9qet2qkTjqmy7qnvMqoX9qs21qtyeqvFfr+08r+3P
r+nar1cBr2QNr4y1r7k5r90trC5+rDP9rEFTrQKlrU1erU2MrUsZrZGRrdd6rk3crlI5rnEfruG4rvEVs+e0s1fSsD1PsFMSsL7i
sLBIsO0NsSM4sYAOsZvxsdYZsi7isj4nsm6BsqcZsrKass+issx1swLSsxCCt/qPt7/UtCFLtF4otHQ3tI73tRA6tYgntbbTtbzL
tc1Vtd5vteCHteEAteautgkrtmZNtrSKttBIttMdttoltvzCu++Au5nyu7bZu9ncuJyBuMj4uNBNuO//uPGGuQmnuRyyuTzSuYoA
ubevubzWukpFunrwuoV7us/TusAQuvzHuw2Nuw9zv+6xv+lFv9H+vAe3vQURvTVgvUsyvZPGvgDXvgn8vjw2vl8wvov7vrA/vstn
vuRAvw2vw4m9w5EMw7R7wAeSwC39wL1mwPKbwRCSwVfxwZq0wa2vwd7pwejZwhK2wizDwkVTwrAcwuL7wuVkwvMkwvU1wxYgwxxV
wy82wzITx+z0x0cCx5kJx6DfxCxBxEKQxFkHxJi5xQq1xR93xS8wxSH9xTYpxU6fxUCBxafCxd3ZxeAHxgYVxhffxjTuxp9HxpV8
xq72xsCUxt+9xwAsxz7Zy201y2c5y43My4iDy6P4y7ZMy81Wy9SgyAgIyDvOyGF+yOsqybifyhXrykPGymwFyvBOyyEgz0tWz2ue
z3bVz5/ez6Laz8gbzCntzDw3zEKszOY7zTT3zWDMzXB9zXUGzXvBzZVYzaEUzcr7zeJ3zf/sziZizoChzovczqgszs3szvMQzxFY
zxlR
"""
