; What pool.ll needs of an x86-64 processor.

declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)

define internal void @relax() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}

define internal i64 @float_mode() nounwind {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %mxcsr = load i32, ptr %slot
  %mode = zext i32 %mxcsr to i64
  ret i64 %mode
}

; MXCSR's sticky flags stay. Every exception is masked, and FTZ, DAZ and the rounding bits are clear.
define internal i64 @default_float_mode(i64 %mode) nounwind {
  %flags = and i64 %mode, u0x3F
  %default = or i64 %flags, u0x1F80
  ret i64 %default
}

define internal void @set_float_mode(i64 %mode) nounwind {
  %slot = alloca i32
  %mxcsr = trunc i64 %mode to i32
  store i32 %mxcsr, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void
}
