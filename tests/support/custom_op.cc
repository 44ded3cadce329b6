// An op library as a user builds one. Its op, PassOn, returns its float input.

#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"

static void pass_on(void* kernel, TF_OpKernelContext* context) {
  TF_Status* status = TF_NewStatus();
  TF_Tensor* input;
  TF_GetInput(context, 0, &input, status);
  TF_SetOutput(context, 0, input, status);
  TF_DeleteTensor(input);
  TF_DeleteStatus(status);
}

__attribute__((constructor)) static void register_op(void) {
  TF_Status* status = TF_NewStatus();
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder("PassOn");
  TF_OpDefinitionBuilderAddInput(op, "x: float");
  TF_OpDefinitionBuilderAddOutput(op, "y: float");
  TF_RegisterOpDefinition(op, status);
  TF_KernelBuilder* kernel = TF_NewKernelBuilder("PassOn", "CPU", nullptr, pass_on, nullptr);
  TF_RegisterKernelBuilder("PassOn", kernel, status);
  TF_DeleteStatus(status);
}
