// Converts a raw little-endian tensor between float16 and float32 with System.Half.
//
//   narrowcast image cat.jpg -o cat.f16
//   dotnet run --project examples/half_tensor -- widen cat.f16 cat.f32

using System.Runtime.InteropServices;

if (args.Length != 3 || args[0] is not ("widen" or "narrow"))
{
    Console.Error.WriteLine("usage: HalfTensor widen|narrow SOURCE DESTINATION");
    return 2;
}

byte[] bytes = File.ReadAllBytes(args[1]);
using FileStream destination = File.Create(args[2]);

if (args[0] == "widen")
{
    // The bytes are Half values already: reinterpret them, then convert each.
    Half[] halves = MemoryMarshal.Cast<byte, Half>(bytes).ToArray();
    float[] floats = Array.ConvertAll(halves, half => (float)half);
    destination.Write(MemoryMarshal.AsBytes(floats.AsSpan()));
}
else
{
    // (Half)0.56f rounds to nearest even, to the bits 0x387B. (ushort)0.56f would be 0.
    float[] floats = MemoryMarshal.Cast<byte, float>(bytes).ToArray();
    ushort[] bits = Array.ConvertAll(floats, value => BitConverter.HalfToUInt16Bits((Half)value));
    destination.Write(MemoryMarshal.AsBytes(bits.AsSpan()));
}
return 0;
