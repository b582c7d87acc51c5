; Reads a tuple of arrays in one call, through DLPack's C exchange interface. See exchange.py.

%DLTensor = type { ptr, i64, i32, i32, ptr, ptr, i64 }  ; data, device, ndim, dtype, shape, strides, offset
%Reader = type { ptr, ptr, ptr }                        ; the producer's function, and two of its classes

declare i64 @PyTuple_Size(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyObject_Type(ptr)
declare void @Py_DecRef(ptr)
declare void @PyErr_Clear()
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @Py_BuildValue(ptr, ...)

@pair = private constant [3 x i8] c"NN\00"
@nothing = private constant [1 x i8] c"\00"

; Writes an array's facts, and gives its address; or 0 if Python has to look at it.
define internal { i64, ptr } @describe_one(ptr %reader_at, ptr %array, ptr %facts) nounwind {
entry:
  %tensor_at = alloca %DLTensor
  %reader = load %Reader, ptr %reader_at
  %read = extractvalue %Reader %reader, 0
  %first_class = extractvalue %Reader %reader, 1
  %second_class = extractvalue %Reader %reader, 2
  %class = call ptr @PyObject_Type(ptr %array)
  call void @Py_DecRef(ptr %class)
  %is_first = icmp eq ptr %class, %first_class
  %is_second = icmp eq ptr %class, %second_class
  %is_known = or i1 %is_first, %is_second
  br i1 %is_known, label %ask, label %refuse
ask:
  %status = call i32 %read(ptr %array, ptr %tensor_at)
  %is_read = icmp eq i32 %status, 0
  br i1 %is_read, label %check, label %clear
check:
  %tensor = load %DLTensor, ptr %tensor_at
  %data = extractvalue %DLTensor %tensor, 0
  %offset = extractvalue %DLTensor %tensor, 6
  %ndim = extractvalue %DLTensor %tensor, 2
  %strides = extractvalue %DLTensor %tensor, 5
  %base = ptrtoint ptr %data to i64
  ; An array with no memory has just its offset for an address.
  %has_memory = icmp ugt i64 %base, u0x200000000
  %is_short = icmp ule i32 %ndim, 16
  %is_plain = and i1 %has_memory, %is_short
  br i1 %is_plain, label %write, label %refuse
write:
  %address = add i64 %base, %offset
  %misalignment = and i64 %address, 15
  store i64 %misalignment, ptr %facts
  %kind_at = getelementptr i64, ptr %facts, i64 1
  %device_at = getelementptr %DLTensor, ptr %tensor_at, i32 0, i32 1
  call void @llvm.memcpy.p0.p0.i64(ptr %kind_at, ptr %device_at, i64 16, i1 false)  ; with ndim and dtype
  %rank = zext i32 %ndim to i64
  %bytes = mul i64 %rank, 8
  %shape = extractvalue %DLTensor %tensor, 4
  %shape_at = getelementptr i64, ptr %facts, i64 3
  call void @llvm.memcpy.p0.p0.i64(ptr %shape_at, ptr %shape, i64 %bytes, i1 false)
  %strides_at = getelementptr i64, ptr %shape_at, i64 %rank
  call void @llvm.memcpy.p0.p0.i64(ptr %strides_at, ptr %strides, i64 %bytes, i1 false)
  %end = getelementptr i64, ptr %strides_at, i64 %rank
  %with_address = insertvalue { i64, ptr } poison, i64 %address, 0
  %result = insertvalue { i64, ptr } %with_address, ptr %end, 1
  ret { i64, ptr } %result
clear:
  call void @PyErr_Clear()
  br label %refuse
refuse:
  ret { i64, ptr } zeroinitializer
}

; A Python method of a reader's bytes. Gives two bytes objects, the facts and the addresses; or None.
define ptr @describe(ptr %reader_bytes, ptr %arrays) nounwind {
entry:
  %reader = call ptr @PyBytes_AsString(ptr %reader_bytes)
  %count = call i64 @PyTuple_Size(ptr %arrays)
  %fits_stack = icmp ule i64 %count, 1024
  br i1 %fits_stack, label %start, label %refuse
start:
  %room = mul i64 %count, 35                              ; words, for 16 axes
  %facts = alloca i64, i64 %room
  %addresses = alloca i64, i64 %count
  br label %next
next:
  %index = phi i64 [ 0, %start ], [ %after, %one ]
  %end = phi ptr [ %facts, %start ], [ %new_end, %one ]
  %finished = icmp eq i64 %index, %count
  br i1 %finished, label %done, label %one
one:
  %after = add i64 %index, 1
  %array = call ptr @PyTuple_GetItem(ptr %arrays, i64 %index)
  %found = call { i64, ptr } @describe_one(ptr %reader, ptr %array, ptr %end)
  %address = extractvalue { i64, ptr } %found, 0
  %new_end = extractvalue { i64, ptr } %found, 1
  %address_at = getelementptr i64, ptr %addresses, i64 %index
  store i64 %address, ptr %address_at
  %is_refused = icmp eq i64 %address, 0
  br i1 %is_refused, label %refuse, label %next
done:
  %from = ptrtoint ptr %facts to i64
  %to = ptrtoint ptr %end to i64
  %length = sub i64 %to, %from
  %key = call ptr @PyBytes_FromStringAndSize(ptr %facts, i64 %length)
  %address_bytes = mul i64 %count, 8
  %packed = call ptr @PyBytes_FromStringAndSize(ptr %addresses, i64 %address_bytes)
  %both = call ptr (ptr, ...) @Py_BuildValue(ptr @pair, ptr %key, ptr %packed)
  ret ptr %both
refuse:
  %none = call ptr (ptr, ...) @Py_BuildValue(ptr @nothing)
  ret ptr %none
}
