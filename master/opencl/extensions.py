"""Chooses the extensions that the cluster's device claims."""

from __future__ import annotations

from collections.abc import Sequence

from ..plan.hardware import Traits

_INT64 = "cles_khr_int64"
IMAGE_WRITES = "cl_khr_3d_image_writes"

# These add only to OpenCL C 1.2 or to its build options, so they work wherever a node's compiler
# has them. Any other needs calls that the driver lacks, as sub-groups do, or OpenCL 2.0.
_KERNEL_LANGUAGE = frozenset(
    {
        _INT64,
        "cl_amd_fp64",
        "cl_amd_media_ops",
        "cl_amd_media_ops2",
        "cl_amd_popcnt",
        "cl_amd_printf",
        "cl_amd_vec3",
        "cl_APPLE_fp64_basic_ops",
        "cl_arm_core_id",
        "cl_arm_integer_dot_product_accumulate_int8",
        "cl_arm_integer_dot_product_accumulate_int16",
        "cl_arm_integer_dot_product_accumulate_saturate_int8",
        "cl_arm_integer_dot_product_int8",
        "cl_arm_thread_limit_hint",
        "cl_clang_storage_class_specifiers",
        "cl_img_bitwise_ops",
        "cl_img_matrix_multiply",
        "cl_intel_bfloat16_conversions",
        "cl_intel_printf",
        "cl_intel_split_work_group_barrier",
        "cl_intel_vec_len_hint",
        "cl_khr_async_work_group_copy_fence",
        "cl_khr_byte_addressable_store",
        "cl_khr_expect_assume",
        "cl_khr_extended_async_copies",
        "cl_khr_extended_bit_ops",
        "cl_khr_fp16",
        "cl_khr_fp64",
        "cl_khr_global_int32_base_atomics",
        "cl_khr_global_int32_extended_atomics",
        "cl_khr_int64_base_atomics",
        "cl_khr_int64_extended_atomics",
        "cl_khr_integer_dot_product",
        "cl_khr_local_int32_base_atomics",
        "cl_khr_local_int32_extended_atomics",
        "cl_khr_select_fprounding_mode",
        "cl_nv_compiler_options",
        "cl_nv_pragma_unroll",
        "cl_qcom_bitreverse",
        "cl_qcom_dot_product8",
    }
)


def shared_extensions(traits: Sequence[Traits]) -> tuple[str, ...]:
    """The extensions of the kernel language that all these devices have, in alphabetical order.

    One that is about images need only be on those that have images.
    """
    shared = set(_KERNEL_LANGUAGE)
    for each in traits:
        # The full profile has 64-bit integers without saying so.
        shared &= {*each.extensions} if each.is_embedded else {*each.extensions, _INT64}
    if not any(each.is_embedded for each in traits):
        shared.discard(_INT64)
    with_images = [each for each in traits if each.image_formats]
    if with_images and all(IMAGE_WRITES in each.extensions for each in with_images):
        shared.add(IMAGE_WRITES)
    return tuple(sorted(shared))
