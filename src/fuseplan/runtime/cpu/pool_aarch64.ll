; What pool.ll needs of an AArch64 processor.

declare void @llvm.aarch64.isb(i32)
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)

define internal void @relax() nounwind {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}

define internal i64 @float_mode() nounwind {
  %fpcr = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %fpcr
}

define internal i64 @default_float_mode(i64 %mode) nounwind {
  ret i64 0
}

define internal void @set_float_mode(i64 %mode) nounwind {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}
